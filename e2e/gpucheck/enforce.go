package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/cgroups"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

const (
	shareExceeded = "GPU share exceeded"
	cannotBurst   = skipped("the card has hard limits, so no task can burst")
)

func (s *session) stop(ctx context.Context) (string, error) {
	if s.hardLimited(s.cards[0]) {
		return "", cannotBurst
	}
	// With the rest of the card booked, a burst gets no grace.
	done := s.signal()
	neighbour, err := s.startReady(ctx, 1, "fraction = 0.75", "use 1MiB stamp ready await %s", done)
	if err != nil {
		return "", err
	}
	var verdicts, deaths []time.Duration
	for range 3 {
		verdict, death, err := s.stopOnce(ctx)
		if err != nil {
			return "", err
		}
		verdicts, deaths = append(verdicts, verdict), append(deaths, death)
	}
	if err := lab.Raise(done); err != nil {
		return "", err
	}
	if _, err := neighbour.Succeeded(ctx); err != nil {
		return "", err
	}
	return s.within(slices.Max(verdicts), 250*time.Millisecond, fmt.Sprintf("worst of %d bursts: killed after %s and gone after %s; the neighbour ran on",
		len(verdicts), lab.Brief(slices.Max(verdicts)), lab.Brief(slices.Max(deaths))))
}

// stopOnce gives two times, as a real process takes a while to die: CUDA's driver tears its context down first.
func (s *session) stopOnce(ctx context.Context) (verdict, death time.Duration, err error) {
	burst := s.signal()
	hog, err := s.startReady(ctx, 1, underCaps, "use 1MiB stamp ready await %s stamp burst use %dMiB stamp burst forever", burst, s.share()*3/2)
	if err != nil {
		return 0, 0, err
	}
	process, err := lab.Awaiting(s.node, burst)
	if err != nil {
		return 0, 0, err
	}
	soon, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	died, err := lab.TimeDeath(soon, process.PID, func() error { return lab.Raise(burst) })
	if err != nil {
		return 0, 0, err
	}
	if _, err := failsWith(ctx, hog, shareExceeded); err != nil {
		return 0, 0, err
	}
	// The second stamp is missing if the kill came before the allocation had returned.
	stamps, err := hog.Stamps(ctx, "burst", 1)
	if err != nil {
		return 0, 0, err
	}
	status, err := s.node.Control.Status()
	i := slices.IndexFunc(status.Verdicts, func(v control.Verdict) bool { return v.Job == hog.ID })
	if i < 0 {
		return 0, 0, errors.Join(errors.New("the driver's status has no verdict on the hog"), err)
	}
	began := stamps[len(stamps)-1]
	return status.Verdicts[i].Time.Sub(began), died.Sub(began), nil
}

// victim asks for nearly all its share once the signal is raised.
func (s *session) victim(ctx context.Context, burst string) (lab.Job, error) {
	return s.startReady(ctx, 1, underCaps, "use 1MiB stamp ready await %s use %dMiB stamp trained", burst, s.share()-slack)
}

// crowding is an amount that leaves the victim half its share.
func (s *session) crowding() size.MiB { return s.room - s.share()/2 }

// attempts waits for a victim's success, and counts its attempts.
func attempts(ctx context.Context, victim lab.Job) (int, error) {
	allocs, err := victim.Succeeded(ctx)
	if err != nil {
		return 0, err
	}
	if _, err := victim.Said(ctx, "trained", 1); err != nil {
		return 0, err
	}
	return len(lab.Labelled(victim.Output(allocs[0]), "ready")), nil
}

func (s *session) rerunAfterNeighbour(ctx context.Context) (string, error) {
	if s.hardLimited(s.cards[0]) {
		return "", cannotBurst
	}
	// The victim races the watchdog, which may end the burst first.
	const races = 5
	for range races {
		burst := s.signal()
		victim, err := s.victim(ctx, burst)
		if err != nil {
			return "", err
		}
		// The first step takes only what nobody has booked, so that the second is small and quick.
		hog, err := s.start(ctx, 1, underCaps, "use %dMiB use %dMiB touch %s forever", s.room-s.share()-margin, s.crowding(), burst)
		if err != nil {
			return "", err
		}
		if _, err := failsWith(ctx, hog, shareExceeded); err != nil {
			return "", err
		}
		if err := lab.Raise(burst); err != nil {
			return "", err
		}
		if n, err := attempts(ctx, victim); err != nil || n > 1 {
			return fmt.Sprintf("the hog was stopped, and its victim succeeded at attempt %d", n), err
		}
		if err := s.reset(ctx); err != nil {
			return "", err
		}
	}
	return "", skipped(fmt.Sprintf("all %d bursts were over before the victim could run into them", races))
}

func (s *session) rerunAfterForeign(ctx context.Context) (string, error) {
	burst := s.signal()
	victim, err := s.victim(ctx, burst)
	if err != nil {
		return "", err
	}
	hog, err := s.foreign(ctx, s.crowding())
	if err != nil {
		return "", err
	}
	if err := lab.Raise(burst); err != nil {
		return "", err
	}
	alloc, err := victim.Wait(ctx, func(a rig.Alloc) bool { return rig.Ended(a) || len(a.Messages("Retrying")) > 0 })
	if err != nil {
		return "", err
	}
	if named := fmt.Sprintf("pid %d,", hog.pid); !strings.Contains(strings.Join(alloc.Messages("Retrying"), ""), named) {
		return "", fmt.Errorf("no rerun was blamed on %s outside Nomad", named)
	}
	s.endProcesses()
	n, err := attempts(ctx, victim)
	return fmt.Sprintf("a program outside Nomad was named, and its victim succeeded at attempt %d", n), err
}

func (s *session) hardLimited(c gpu.Card) bool { return c.HardLimit && cgroups.IsCgroup2UnifiedMode() }

func (s *session) hardLimit(ctx context.Context) (string, error) {
	i := slices.IndexFunc(s.cards, s.hardLimited)
	if i < 0 {
		return "", skipped(fmt.Sprintf("it needs NVIDIA driver 615 and cgroup v2; this is driver %s, and cgroup v2 is %t", s.inventory.DriverVersion, cgroups.IsCgroup2UnifiedMode()))
	}
	const share = 2 * size.GiB
	job, err := s.start(ctx, 1, underCaps+fmt.Sprintf("%s\nmemory = \"%dMiB\"", poolOf(i), share), "use %dMiB stamp ready total use %dMiB sleep 5s", share/2, 2*share)
	if err != nil {
		return "", err
	}
	alloc, err := failsWith(ctx, job, "GPU out of memory: the task needed more than its own share")
	if err != nil {
		return "", err
	}
	err = rig.Poll(ctx, func() error {
		if !strings.Contains(job.Output(alloc), fmt.Sprintf("\n%d\n", share)) {
			return fmt.Errorf("CUDA did not give the share of %s as the card's total", share)
		}
		return nil
	})
	return fmt.Sprintf("CUDA gave %s as the total, and refused more", share), err
}
