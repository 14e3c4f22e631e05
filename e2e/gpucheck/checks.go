package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
)

const (
	// checkLimit turns a hang into a failure, and runLimit leaves a minute of the eight for unpacking and tidying.
	checkLimit = 2 * time.Minute
	runLimit   = 7 * time.Minute
)

// A check returns what it saw, or an error. It starts on idle cards.
type check struct {
	name string
	run  func(*session, context.Context) (string, error)
}

// The first ones tell a fault of the machine from one of the sandbox.
var checks = []check{
	{"attributes", (*session).attributes},
	{"context", (*session).contextSize},
	{"nvml-latency", (*session).nvmlLatency},
	{"linger", (*session).linger},
	{"sandbox", (*session).sandbox},
	{"stop", (*session).stop},
	{"rerun", (*session).rerunAfterNeighbour},
	{"rerun-foreign", (*session).rerunAfterForeign},
	{"hard-limit", (*session).hardLimit},
	{"torch", capOf("torch", 0.9)},
	{"torch-probed", capOf("torch-probed", 0.9)},
	{"raise", (*session).raise},
	{"purge", (*session).purge},
	{"pools", (*session).pools},
	{"load", (*session).load},
	{"image", (*session).image},
	{"image-cdi", (*session).imageWithCDI},
	{"slowdown", (*session).slowdown},
	// Under a hard limit JAX takes 75% of the share, and CatBoost grows as it likes.
	{"jax", capOf("jax", 0.6)},
	{"cupy", capOf("cupy", 0.9)},
	{"catboost", capOf("catboost", 0.5)},
}

// skipped is the error of a check that cannot apply, and says why.
type skipped string

func (s skipped) Error() string { return string(s) }

func checkNames(list []check) string {
	var names []string
	for _, c := range list {
		names = append(names, c.name)
	}
	return strings.Join(names, ",")
}

func choose(names []string) ([]check, error) {
	for _, name := range names {
		if !slices.ContainsFunc(checks, func(c check) bool { return c.name == name }) {
			return nil, fmt.Errorf("there is no check %q: choose from %s", name, checkNames(checks))
		}
	}
	return slices.DeleteFunc(slices.Clone(checks), func(c check) bool { return !slices.Contains(names, c.name) }), nil
}

// runChecks tells progress of each result as it comes, in case the run is cut short.
func runChecks(ctx context.Context, o options, chosen []check, progress io.Writer) record {
	ctx, cancel := context.WithTimeout(ctx, runLimit)
	defer cancel()
	r, s := newRecord(o.simulated), &session{options: o}
	add := func(res result) {
		r.Results = append(r.Results, res)
		fmt.Fprintf(progress, "%s %s (%.0f s): %s\n%s", res.Outcome, res.Check, res.Seconds, res.Detail, res.Diagnosis)
	}
	setUp := s.try(ctx, check{"set-up", (*session).open})
	add(setUp)
	if setUp.Outcome == pass {
		r.describe(s)
		for _, c := range chosen {
			add(s.try(ctx, check{c.name, func(s *session, ctx context.Context) (string, error) {
				if err := s.reset(ctx); err != nil {
					return "", fmt.Errorf("not run: %w", err)
				}
				return c.run(s, ctx)
			}}))
		}
	}
	if err := s.close(); err != nil {
		add(result{Check: "tidy-up", Outcome: fail, Detail: err.Error()})
	}
	r.Seconds = time.Since(r.Began).Seconds()
	return r
}

func (s *session) try(ctx context.Context, c check) result {
	res := result{Check: c.name, Outcome: fail, Detail: "not run: the time was used up, or the run was interrupted"}
	if ctx.Err() != nil {
		return res
	}
	ctx, cancel := context.WithTimeout(ctx, checkLimit)
	defer cancel()
	began := time.Now()
	seen, err := c.run(s, ctx)
	switch {
	case err == nil:
		res.Outcome, res.Detail = pass, seen
	case errors.As(err, new(skipped)):
		res.Outcome, res.Detail = skip, err.Error()
	default:
		res.Detail, res.Diagnosis = err.Error(), s.diagnose()
	}
	res.Seconds = time.Since(began).Seconds()
	return res
}

// within holds a time to its goal. A simulated card's times are only given, as they would judge the machine's load.
func (s *session) within(took, goal time.Duration, seen string) (string, error) {
	if took > goal && !s.simulated {
		return "", fmt.Errorf("%s; the goal is %s", seen, goal)
	}
	return seen, nil
}
