package account

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/bubble"
)

func TestASilentDirectoryTakesBoundedTimeAndThreads(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		back, start := make(chan struct{}), time.Now()
		lookup := func() (string, error) { <-back; return "found", nil }
		for range 100 {
			_, err := inTime(directory, lookup)
			must.ErrorIs(t, err, ErrNoAnswer)
		}
		must.Eq(t, maxOverdue*answerWithin, time.Since(start))

		close(back)
		synctest.Wait()
		found, err := inTime(directory, lookup)
		must.NoError(t, err)
		must.Eq(t, "found", found)
	})
}

func TestAHomeThatHangsLeavesTheDirectoryOpen(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		back := make(chan struct{})
		for range maxOverdue {
			_, _ = inTime(homes, func() (any, error) { <-back; return nil, nil })
		}
		root := func(home bool) error {
			_, err := Policy{Rules: []Rule{{Name: "root", Namespaces: []string{"ops"}, Home: home}}}.Open("root", "ops")
			return err
		}
		must.NoError(t, root(false))
		must.ErrorIs(t, root(true), ErrNoAnswer)
		must.ErrorContains(t, root(true), "file server")

		close(back)
		synctest.Wait()
		must.NoError(t, root(true))
	})
}
