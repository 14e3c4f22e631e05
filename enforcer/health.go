package enforcer

import (
	"errors"
	"fmt"
	"time"

	"github.com/gpushare/gpushare/internal/gpu"
)

// health is what has gone wrong with a card lately.
type health struct {
	// err is from the last read, and failingSince when reads began to fail.
	err          error
	failingSince time.Time
	xid          int
	xidAt        time.Time
}

// problem says why the card is unhealthy, or "". Nothing announces the end of
// an XID, so a card is trusted again once it has been quiet for UnreadableAfter.
func (h health) problem(c Config, now time.Time) (NoticeKind, string) {
	switch {
	case errors.Is(h.err, gpu.ErrLost):
		return Faulty, "the card is lost"
	case h.xid != 0 && now.Sub(h.xidAt) < c.UnreadableAfter:
		return Faulty, fmt.Sprintf("the card reported XID %d", h.xid)
	case h.err != nil && now.Sub(h.failingSince) >= c.UnreadableAfter:
		return Unreadable, fmt.Sprintf("no reading for %s (%v)", c.UnreadableAfter, h.err)
	}
	return 0, ""
}
