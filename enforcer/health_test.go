package enforcer

import (
	"errors"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/gpu"
)

func TestBlockedCardHasLongerThanOneThatGivesErrors(t *testing.T) {
	const never = 1 << 20
	for name, c := range map[string]struct {
		blockedAfter time.Duration
		// The read in this second gives an error, and all others block.
		errorAt, blindAt int
	}{
		"only blocks":               {15 * time.Minute, never, 900},
		"an error first":            {15 * time.Minute, 0, 12},
		"an error after a block":    {15 * time.Minute, 25, 37},
		"an error at the very end":  {15 * time.Minute, 895, 900},
		"one limit for both":        {12 * time.Second, 5, 12},
		"no limit of a block's own": {0, never, 12},
	} {
		config := Config{UnreadableAfter: 12 * time.Second, BlockedAfter: c.blockedAfter}
		var h health
		for second := range c.blindAt + 1 {
			err := gpu.ErrTimeout
			if second == c.errorAt {
				err = errors.New("boom")
			}
			h.failed(at(1000*second), err)
			trouble, problem := h.problem(config, at(1000*second))
			must.Eq(t, second == c.blindAt, trouble == blind, must.Sprint(name, " at ", second))
			must.Eq(t, second >= 12, problem != "", must.Sprint(name, " at ", second))
		}
	}
}

func TestErrorBeforeTheLastReadingDoesNotShortenABlock(t *testing.T) {
	var h health
	h.failed(at(0), errors.New("boom"))
	h.err = nil
	h.failed(at(1000), gpu.ErrTimeout)
	trouble, problem := h.problem(Config{UnreadableAfter: 12 * time.Second, BlockedAfter: 15 * time.Minute}, at(60000))
	must.Eq(t, harmless, trouble)
	must.Eq(t, "no reading for 12s (NVML did not answer), so tasks that share it run unwatched, for 15m0s at most", problem)
}
