package account

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/shoenig/test/must"
)

func TestASilentDirectoryTakesBoundedTimeAndThreads(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		back, start := make(chan struct{}), time.Now()
		lookup := func() (string, error) { <-back; return "found", nil }
		for range 100 {
			_, err := inTime(lookup)
			must.ErrorIs(t, err, ErrNoAnswer)
		}
		must.Eq(t, maxOverdue*answerWithin, time.Since(start))

		close(back)
		synctest.Wait()
		found, err := inTime(lookup)
		must.NoError(t, err)
		must.Eq(t, "found", found)
	})
}
