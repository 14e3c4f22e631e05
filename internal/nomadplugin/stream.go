package nomadplugin

import (
	"context"
	"time"
)

// Every feeds a stream: it calls send now and at each interval, until that
// fails or the context ends. The calls fall on whole intervals of the clock, so
// that one wake-up serves every task's stream.
func Every(ctx context.Context, interval time.Duration, send func() error) error {
	if interval <= 0 {
		interval = time.Second
	}
	for {
		if err := send(); err != nil {
			return err
		}
		select {
		case <-time.After(time.Until(time.Now().Round(interval).Add(interval))):
		case <-ctx.Done():
			return nil
		}
	}
}
