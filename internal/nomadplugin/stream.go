package nomadplugin

import (
	"context"
	"time"
)

// Every feeds a stream: it calls send now and at each interval, until that
// fails or the context ends.
func Every(ctx context.Context, interval time.Duration, send func() error) error {
	if interval <= 0 {
		interval = time.Second
	}
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		if err := send(); err != nil {
			return err
		}
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return nil
		}
	}
}
