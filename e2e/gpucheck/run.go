package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"runtime/debug"
	"time"
)

const (
	// runLimit leaves two of ten minutes for unpacking, the last diagnosis and tidying.
	runLimit = 8 * time.Minute
	// grace is how long a check may overstay before the run goes on without it.
	grace         = 5 * time.Second
	diagnoseLimit = 15 * time.Second
	tidyLimit     = 40 * time.Second
)

// runChecks saves the record before each check, worded to be true if the run is killed then.
func runChecks(ctx context.Context, o options, chosen []check, progress io.Writer, save func(*record)) *record {
	ctx, cancel := context.WithTimeoutCause(ctx, o.limit, fmt.Errorf("the run's %s were used up", o.limit))
	defer cancel()
	r, s := newRecord(o.simulated), &session{options: o}
	for _, c := range chosen {
		r.Results = append(r.Results, result{Check: c.name, Outcome: fail, Detail: notRun + "the run was killed first"})
	}
	tell := func(res result) {
		fmt.Fprintf(progress, "%s %s (%.0f s): %s\n%s", res.Outcome, res.Check, res.Seconds, res.Detail, res.Diagnosis)
	}
	// A check that cannot run passes on the reason of the one that it needs.
	hindrance := map[string]error{}
	if _, err := bounded(ctx, time.Minute, s.open); err != nil {
		hindrance[""] = err
	}
	for i, c := range chosen {
		res := &r.Results[i]
		if hindrance[c.name] = cmp.Or(hindrance[c.needs], context.Cause(ctx)); hindrance[c.name] != nil {
			res.Detail = notRun + hindrance[c.name].Error()
			continue
		}
		res.Detail = "the run was killed during this check"
		save(r.update(s))
		if *res = s.try(ctx, c); res.Outcome == fail {
			hindrance[c.name] = fmt.Errorf("%s failed: %.200s", c.name, res.Detail)
			save(r.update(s))
			res.Diagnosis = s.diagnose(ctx)
		}
		tell(*res)
	}
	save(r.update(s))
	if _, err := bounded(context.WithoutCancel(ctx), tidyLimit, s.close); err != nil {
		r.Results = append(r.Results, result{Check: "tidy-up", Outcome: fail, Detail: err.Error()})
	}
	r.Finished = true
	save(r.update(s))
	return r
}

func (s *session) try(ctx context.Context, c check) result {
	began := time.Now()
	seen, err := bounded(ctx, cmp.Or(s.each, c.limit), func(ctx context.Context) (string, error) {
		if why, ruledOut := notOnUnified[c.name]; ruledOut && s.unified() {
			return "", why
		}
		if err := s.reset(ctx); err != nil {
			return "", fmt.Errorf("%s%w", notRun, err)
		}
		return c.run(s, ctx)
	})
	res := result{Check: c.name, Outcome: pass, Detail: seen, Seconds: time.Since(began).Seconds(), Facts: s.takeFacts()}
	if errors.As(err, new(skipped)) {
		res.Outcome, res.Detail = skip, err.Error()
	} else if err != nil {
		res.Outcome, res.Detail = fail, err.Error()
	}
	return res
}

// bounded returns soon after the limit, even if the work is stuck in the kernel, and survives its panic.
func bounded(ctx context.Context, limit time.Duration, work func(context.Context) (string, error)) (string, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("no end within %s", limit))
	defer cancel()
	var seen string
	done := make(chan error, 1)
	go func() {
		var err error
		defer func() {
			if cause := recover(); cause != nil {
				err = fmt.Errorf("the check itself is at fault: %v\n%s", cause, debug.Stack())
			}
			done <- err
		}()
		seen, err = work(ctx)
	}()
	select {
	case err := <-done:
		return seen, err
	case <-ctx.Done():
	}
	select {
	case err := <-done:
		if errors.Is(err, ctx.Err()) && !errors.Is(err, context.Cause(ctx)) {
			err = fmt.Errorf("%w: %w", context.Cause(ctx), err)
		}
		return seen, err
	case <-time.After(grace):
		return "", fmt.Errorf("%w, and it is left behind", context.Cause(ctx))
	}
}
