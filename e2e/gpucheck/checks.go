package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"
)

// A check returns what it saw, or an error. It starts on idle cards.
type check struct {
	name string
	// needs is an earlier check that must pass first, and is run even if not chosen.
	needs string
	limit time.Duration
	run   func(*session, context.Context) (string, error)
}

const (
	cards   = "cards"
	nomad   = "set-up"
	limited = "limiter"

	short = 30 * time.Second
	usual = time.Minute
	// long allows for reading a framework's gigabytes from a cold disk.
	long = 2 * time.Minute
)

// A borrowed machine may give one try, so those that need least and teach most come first.
var checks = []check{
	{"machine", "", short, (*session).machine},
	{"nvml-raw", "", usual, (*session).nvmlRaw},
	{cards, "", usual, (*session).findCards},
	{"context", cards, short, (*session).contextSize},
	{"nvml-raw-busy", cards, short, (*session).nvmlRawBusy},
	{"nvml-latency", cards, short, (*session).nvmlLatency},
	{"nvml-lock", cards, short, (*session).nvmlLock},
	{"linger", cards, short, (*session).linger},
	{"unified-memory", cards, short, (*session).unifiedMemory},
	{"torch-overhead", cards, long, (*session).torchOverhead},

	{nomad, cards, usual, (*session).startNomad},
	{"sandbox", nomad, short, (*session).sandbox},

	{limited, nomad, short, (*session).limiterTry},
	{"limiter-totals", limited, short, (*session).limiterTotals},
	{"limiter-smi", limited, short, (*session).limiterSMI},
	{"limiter-calls", limited, usual, (*session).limiterCalls},
	{"limiter-kernel", limited, short, (*session).limiterKernel},
	{"limiter-wait", limited, short, (*session).limiterWait},
	{"limiter-refusal", limited, short, (*session).limiterRefusal},
	{"limiter-overhead", limited, short, (*session).limiterOverhead},
	{"limiter-cost", limited, short, (*session).limiterCost},
	{"compute-quarter", limited, usual, (*session).computeQuarter},
	{"compute-idle", limited, usual, (*session).computeIdle},
	{"unified-share", limited, usual, (*session).unifiedShare},
	{"limiter-torch", limited, long, (*session).limiterTorch},
	{"limiter-step", limited, usual, (*session).limiterStep},

	{"training", nomad, long, (*session).training},
	{"stop", nomad, usual, (*session).stop},
	{"rerun", nomad, long, (*session).rerunAfterNeighbour},
	{"rerun-foreign", nomad, usual, (*session).rerunAfterForeign},
	{"compute", nomad, short, (*session).compute},
	{"driver-libraries", nomad, short, (*session).driverLibraries},
	{"image-cuda", nomad, short, (*session).imageWithCUDA},
	{"image-cdi", nomad, short, (*session).imageWithCDI},
	{"hard-limit", nomad, short, (*session).hardLimit},
	{"attributes", nomad, short, (*session).attributes},
	{"torch", nomad, usual, capOf("torch", 0.9)},
	// Under a hard limit JAX takes 75% of the share, and CatBoost grows as it likes.
	{"jax", nomad, usual, capOf("jax", 0.6)},
	{"cupy", nomad, usual, capOf("cupy", 0.9)},
	{"catboost", nomad, usual, capOf("catboost", 0.5)},
	{"mig", nomad, usual, (*session).mig},
	{"slowdown", nomad, long, (*session).slowdown},

	// These depend little on the card, so the simulated one says most of it already.
	{"load", nomad, long, (*session).load},
	{"purge", nomad, usual, (*session).purge},
	{"raise", nomad, usual, (*session).raise},
	{"pools", nomad, usual, (*session).pools},
	{"torch-probed", nomad, usual, capOf("torch-probed", 0.9)},
	{"image", nomad, short, (*session).image},
	{"other-drivers", nomad, usual, (*session).otherDrivers},
	{"host-devices", nomad, short, (*session).hostDevices},
	{"nvenc", nomad, short, (*session).nvenc},

	// Last, since one report has a host hang when a restored process was killed.
	{"park", nomad, long, (*session).park},
}

// skipped is the error of a check that cannot apply, or cannot tell, and says why.
type skipped string

func (s skipped) Error() string { return string(s) }

func checkNames(list []check) string {
	var names []string
	for _, c := range list {
		names = append(names, c.name)
	}
	return strings.Join(names, ",")
}

// choose adds the checks that the named ones need.
func choose(names []string) ([]check, error) {
	for _, name := range names {
		if !slices.ContainsFunc(checks, func(c check) bool { return c.name == name }) {
			return nil, fmt.Errorf("there is no check %q: choose from %s", name, checkNames(checks))
		}
	}
	for _, c := range slices.Backward(checks) {
		if slices.Contains(names, c.name) {
			names = append(names, c.needs)
		}
	}
	return slices.DeleteFunc(slices.Clone(checks), func(c check) bool { return !slices.Contains(names, c.name) }), nil
}

// within holds a time to its goal. A simulated card's times are only given, as they would judge the machine's load.
func (s *session) within(took, goal time.Duration, seen string) (string, error) {
	if took > goal && !s.simulated {
		return "", fmt.Errorf("%s; the goal is %s", seen, goal)
	}
	return seen, nil
}
