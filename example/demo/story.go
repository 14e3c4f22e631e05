package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/gpushare/gpushare/example/cudahog"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

const aQuarter = "fraction = 0.25"

// story is what the jobs do. What comes of it is never assumed: it is read from Nomad and the driver.
type story struct {
	*follower
	card control.Card // the one that is shared, as it was before the first job
}

func newStory(s *stage) *story { return &story{follower: newFollower(s)} }

func (s *story) tell(ctx context.Context) error {
	for _, act := range []func(context.Context) error{s.chooseCard, s.refuse, s.share, s.queue, s.burst, s.finish, s.wake, s.conclude} {
		if err := act(ctx); err != nil {
			return err
		}
		pause(ctx)
	}
	return nil
}

func (s *story) chooseCard(ctx context.Context) error {
	err := s.until(ctx, "the cards to be read", func() bool {
		return slices.ContainsFunc(s.status.Cards, func(c control.Card) bool { return c.Readable }) &&
			!slices.ContainsFunc(s.status.Cards, func(c control.Card) bool { return c.Healthy && !c.Readable })
	})
	if err != nil {
		return err
	}
	for _, c := range s.status.Cards {
		say("  card %d: %s, %s, of which %s can be shared now", c.Index, c.Model, c.Total, c.Room)
	}
	s.card = slices.MaxFunc(s.status.Cards, func(a, b control.Card) int { return cmp.Compare(a.Room, b.Room) })
	if !idle(s.card) {
		return errors.New("other programs are using the cards: end them, or run `make demo ARGS=-simulated`")
	}
	return nil
}

// idle allows for a desktop, around which shares shrink.
func idle(c control.Card) bool { return c.Healthy && c.Usable-c.Room < 3*size.GiB/2 }

func (s *story) quarter() size.MiB { return s.card.Room / 4 }

// refuse shows a job what the limiter shows it, and lets it ask for more.
func (s *story) refuse(ctx context.Context) error {
	heading("1. A job sees its share as the card, and is refused more")
	say("It has `gpu { %s }`. The indented lines are what Nomad's UI shows of each job.", aQuarter)
	s.mayFail = append(s.mayFail, "greedy")
	err := errors.Join(s.drainOthers(true), s.submit(ctx, "greedy", aQuarter, "info", "use", mib(s.quarter()/2), "use", mib(2*s.quarter())))
	if err != nil {
		return err
	}
	var free, total size.MiB
	err = s.until(ctx, "the greedy job to end", func() bool {
		// The burst is sized by what is in use, so the job's memory must be gone, also if no reading saw whose it was.
		if !s.ended("greedy") || s.cardNow().Room < s.card.Room-cudahog.Context/2 {
			return false
		}
		_, err := fmt.Sscanf(s.output(ctx, "greedy"), "cuda free %d total %d", &free, &total)
		return err == nil
	})
	if err == nil {
		say("CUDA had told it that the card has %s, of which %s were free.", total, free)
	}
	return err
}

// share fills one card with four jobs, of which the last will burst.
func (s *story) share(ctx context.Context) error {
	heading("2. Four jobs share card %d", s.card.Index)
	say("Each has a quarter. The hog has `limiter = false`, and stands for a program that goes round the limiter.")
	quarter := s.quarter()
	uses := map[string]size.MiB{"trainer": quarter / 4, "notebook": quarter / 2, "server": quarter / 2}
	err := errors.Join(
		s.submit(ctx, "trainer", aQuarter+"\nallocation_wait = \"0s\"", "say", "starting", "use", mib(uses["trainer"]), "await", s.signal("burst"),
			"use", mib(quarter*85/100), "sleep", "2s", "say", "trained"),
		s.submit(ctx, "notebook", aQuarter, "use", mib(uses["notebook"]), "await", s.signal("done")),
		s.submit(ctx, "server", aQuarter, "use", mib(uses["server"]), "await", s.signal("burst"),
			"stamp", "asked", "use", mib(quarter*85/100), "stamp", "granted", "await", s.signal("done")),
	)
	if err != nil {
		return err
	}
	if err := s.until(ctx, "three jobs to take their memory", func() bool { return s.hold(uses) }); err != nil {
		return err
	}
	// The hog can get this much, and leaves less than the trainer or the server is about to need.
	most := s.card.Usable - s.cardNow().Used - quarter/8
	if err := s.submit(ctx, "hog", aQuarter+"\nlimiter = false", "use", mib(quarter/4), "await", s.signal("go"), "use", mib(most), "touch", s.signal("burst"), "forever"); err != nil {
		return err
	}
	uses["hog"] = quarter / 4
	if err := s.until(ctx, "the hog to start", func() bool { return s.hold(uses) && s.heardFrom("trainer", "notebook", "server", "hog") }); err != nil {
		return err
	}
	return s.drainOthers(false)
}

// drainOthers keeps the four together, where gpushare would spread them over the cards.
func (s *story) drainOthers(drained bool) (err error) {
	for _, c := range s.status.Cards {
		if c.UUID != s.card.UUID {
			err = errors.Join(err, s.node.Control.SetDrained(c.UUID, drained))
		}
	}
	return err
}

func (s *story) cardNow() control.Card {
	for _, c := range s.status.Cards {
		if c.UUID == s.card.UUID {
			return c
		}
	}
	return control.Card{}
}

// hold reports whether these jobs have taken their memory, give or take a real card's context.
func (s *story) hold(uses map[string]size.MiB) bool {
	settled := 0
	for _, h := range s.cardNow().Holders {
		if use, named := uses[h.Job]; named && h.Used != nil && *h.Used > max(0, use-cudahog.Context) {
			settled++
		}
	}
	return settled == len(uses)
}

func (s *story) queue(ctx context.Context) error {
	if slices.ContainsFunc(s.status.Cards, func(c control.Card) bool { return c.UUID != s.card.UUID && idle(c) }) {
		heading("3. One job takes a whole card, and one more asks for a quarter")
		if err := s.submit(ctx, "whole", "fraction = 1", "use", "1GiB", "await", s.signal("done")); err != nil {
			return err
		}
		if err := s.until(ctx, "the whole card to be granted", func() bool { return s.heardFrom("whole") }); err != nil {
			return err
		}
	} else {
		heading("3. One more job asks for a quarter")
	}
	if err := s.submit(ctx, "latecomer", aQuarter, "use", "768MiB", "sleep", "1s"); err != nil {
		return err
	}
	return s.until(ctx, "the latecomer to be queued or started", func() bool { return s.heardFrom("latecomer") })
}

func (s *story) burst(ctx context.Context) error {
	heading("4. The hog bursts")
	say("It asks CUDA for nearly all the free memory, just as the server and the trainer grow within their own shares. " +
		"The trainer has `allocation_wait = \"0s\"`, so only the server may wait for its memory.")
	if s.status.HardLimit {
		say("This NVIDIA driver has hard limits, so the hog should be refused and the others should notice nothing.")
	}
	if err := s.raise("go"); err != nil {
		return err
	}
	s.mayFail = append(s.mayFail, "hog")
	if err := s.until(ctx, "the verdict on the hog", func() bool { return s.judged("hog", "") }); err != nil {
		return err
	}
	// The hog gives this signal itself, unless it was refused or stopped first.
	if err := s.raise("burst"); err != nil {
		return err
	}
	if err := s.tellWait(ctx); err != nil {
		return err
	}
	return s.until(ctx, "the trainer to finish", func() bool { return s.ended("hog", "trainer") })
}

// tellWait goes by the server's own clock.
func (s *story) tellWait(ctx context.Context) error {
	var asked, granted time.Duration
	err := s.until(ctx, "the server to get its memory", func() bool {
		_, last, _ := strings.Cut(s.output(ctx, "server"), "granted")
		_, askedErr := fmt.Sscanf(s.output(ctx, "server"), "asked %d", &asked)
		_, grantedErr := fmt.Sscanf(last, "%d\n", &granted)
		return askedErr == nil && grantedErr == nil
	})
	if err == nil && !s.judged("server", control.Rerun) {
		event("server", green, fmt.Sprintf("Its allocation waited %s and succeeded. It saw no error.", (granted-asked).Round(time.Millisecond)))
	}
	return err
}

func (s *story) judged(job string, kind control.VerdictKind) bool {
	return slices.ContainsFunc(s.status.Verdicts, func(v control.Verdict) bool { return v.Job == job && (kind == "" || v.Kind == kind) })
}

func (s *story) finish(ctx context.Context) error {
	heading("5. The others finish")
	if err := s.raise("done"); err != nil {
		return err
	}
	return s.until(ctx, "the jobs to finish", func() bool { return s.ended(s.jobs...) })
}

func (s *story) conclude(context.Context) error {
	heading("What happened")
	if s.judged("greedy", control.ShareExceeded) {
		say("The greedy job had no limiter, so it got the memory and was stopped.")
	} else {
		say("The greedy job was refused, and took nothing from anyone.")
	}
	switch {
	case !s.judged("hog", control.ShareExceeded):
		say("The hog was refused the memory and failed by itself. No other job noticed.")
	case s.judged("trainer", control.Rerun):
		say("The hog was stopped. The trainer had run out of memory through no fault of its own, so gpushare reran it " +
			"in the same allocation, with Nomad's restarts off, and it succeeded. No other job saw an error.")
	default:
		say("The hog was stopped. The trainer got its memory all the same, so it needed no rerun.")
	}
	say("\nEach page says why. For a chart, go up to its allocation, then to Files and gpu-reports.")
	for _, job := range s.jobs {
		outcome := s.allocs[job].ClientStatus
		if outcome == api.AllocClientStatusComplete {
			outcome = "succeeded"
		}
		fmt.Printf("  %-*s  %-9s  %s/ui/allocations/%s/%s\n", nameWidth, job, outcome, s.cluster.Address, s.allocs[job].ID, rig.TaskName)
	}
	return nil
}

func mib(m size.MiB) string { return fmt.Sprintf("%dMiB", m) }
