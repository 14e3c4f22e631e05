package lab

import (
	"context"
	"errors"
	"os"

	"github.com/gpushare/gpushare/internal/usage"
)

// SeedUsage gives a state_dir that has no driver yet so many past runs, through the store's own writer.
func SeedUsage(ctx context.Context, stateDir string, count int, run func(i int) usage.Record) error {
	const batch = 20_000
	if err := os.MkdirAll(stateDir, 0o700); err != nil {
		return err
	}
	writing, end := context.WithCancelCause(ctx)
	defer end(nil)
	var (
		store *usage.Store
		next  int
	)
	// The store asks for live runs before each write, and so after the write before.
	feed := func() []usage.Record {
		if next == count {
			end(nil)
		}
		for last := min(next+batch, count); next < last; next++ {
			store.Add(run(next))
		}
		store.Hurry()
		return nil
	}
	store = usage.New(usage.Options{StateDir: stateDir, Live: feed, Note: func(_ string, err error) {
		if err != nil {
			end(err)
		}
	}})
	store.Open(writing)
	if <-writing.Done(); !errors.Is(context.Cause(writing), context.Canceled) {
		return context.Cause(writing)
	}
	return ctx.Err()
}
