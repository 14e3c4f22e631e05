package main

// A task that fills its share to the brim runs under caps: the limiter would keep the context allowance from it.

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// poolOf is the line of a gpu block that asks for this one of the session's cards.
func poolOf(card int) string {
	return fmt.Sprintf("pool = %q", []string{model.DefaultPool, secondPool}[card])
}

func (s *session) raise(ctx context.Context) (string, error) {
	if err := s.node.Control.SetRunsPerCard(model.DefaultPool, 1); err != nil {
		return "", err
	}
	leave, finish := s.signal(), s.signal()
	whole, err := s.startReady(ctx, 1, "retries = 0", "use %dMiB stamp ready await %s", s.room*3/4, leave)
	if err != nil {
		return "", err
	}
	if err := s.node.Control.SetRunsPerCard(model.DefaultPool, runsPerCard); err != nil {
		return "", err
	}
	quarters, err := s.start(ctx, runsPerCard, underCaps+"retries = 0", "use %dMiB stamp ready await %s", s.share()-slack, finish)
	if err != nil {
		return "", err
	}
	if _, err := s.awaitLoad(ctx, 1, runsPerCard); err != nil {
		return "", err
	}
	if err := lab.Raise(leave); err != nil {
		return "", err
	}
	if _, err := whole.Succeeded(ctx); err != nil {
		return "", err
	}
	if _, err := quarters.Said(ctx, "ready", runsPerCard); err != nil {
		return "", err
	}
	if err := lab.Raise(finish); err != nil {
		return "", err
	}
	_, err = quarters.Succeeded(ctx)
	return "from 1 run a card to 4: the whole-card run was untouched, and four waited for it and then ran at once", err
}

func (s *session) purge(ctx context.Context) (string, error) {
	const queued = 2
	ran := s.signal()
	doomed, err := s.start(ctx, runsPerCard+queued, underCaps, "touch %s.${NOMAD_ALLOC_INDEX} use %dMiB stamp ready forever", ran, s.share()-slack)
	if err != nil {
		return "", err
	}
	if _, err := doomed.Said(ctx, "ready", runsPerCard); err != nil {
		return "", err
	}
	if _, err := s.awaitLoad(ctx, runsPerCard, queued); err != nil {
		return "", err
	}
	if err := doomed.Stop(ctx, true); err != nil {
		return "", err
	}
	// It fits only once all that the purged tasks held is free. It comes after the purge, so that a client that missed the purge looks again.
	next, err := s.start(ctx, 1, underCaps+"fraction = 1\nretries = 0", "use %dMiB", s.room-margin)
	if err != nil {
		return "", err
	}
	if _, err := next.Succeeded(ctx); err != nil {
		return "", err
	}
	if started, err := filepath.Glob(ran + ".*"); len(started) != runsPerCard {
		return "", errors.Join(fmt.Errorf("%d of the purged job's tasks started, where only %d were running", len(started), runsPerCard), err)
	}
	return "four running tasks stopped, two queued ones never started, and the next task got the whole card", nil
}

func (s *session) pools(ctx context.Context) (string, error) {
	if len(s.cards) < 2 {
		return "", skipped("the machine has one card")
	}
	amount := s.cards[1].Total / 2
	class, err := s.startReady(ctx, 1, poolOf(1)+"\nfraction = 1", "use %dMiB stamp ready forever", amount)
	if err != nil {
		return "", err
	}
	// The first card has room for this one, and must not get it.
	if _, err := s.start(ctx, 1, poolOf(1), "forever"); err != nil {
		return "", err
	}
	other, err := s.startReady(ctx, 1, "", "use %dMiB stamp ready forever", s.share()/2)
	if err != nil {
		return "", err
	}
	alone := func(c control.Card, job lab.Job) bool {
		return len(c.Holders) == 1 && c.Holders[0].Job == job.ID && c.Holders[0].Used != nil && *c.Holders[0].Used > 0
	}
	_, err = lab.AwaitStatus(ctx, s.node, "each pool's task on its own card, and one waiter", func(status control.Status) bool {
		return alone(status.Cards[0], other) && alone(status.Cards[1], class) && len(status.Queue) == 1
	})
	return "each pool's memory was on its own card, and a waiter did not stray to the other", err
}

func (s *session) load(ctx context.Context) (string, error) {
	const tasks = 25
	taskTime := 3 * time.Second
	if s.simulated {
		taskTime = time.Second
	}
	status, err := s.node.Control.Status()
	if err != nil {
		return "", err
	}
	// The first round waits for the rest to queue, so that it is full however slowly tasks start.
	begin, places := s.signal(), runsPerCard*len(s.cards)
	var jobs []lab.Job
	for i, c := range status.Cards {
		count := (tasks + i) / len(s.cards)
		job, err := s.start(ctx, count, underCaps+poolOf(i)+"\nretries = 0", "stamp start use %dMiB await %s sleep %s stamp end", c.Room/runsPerCard-slack, begin, taskTime)
		if err != nil {
			return "", err
		}
		if _, err := job.Said(ctx, "start", runsPerCard); err != nil {
			return "", err
		}
		jobs = append(jobs, job)
	}
	if _, err := s.awaitLoad(ctx, runsPerCard, tasks-places); err != nil {
		return "", err
	}
	began := time.Now()
	if err := lab.Raise(begin); err != nil {
		return "", err
	}
	schedule, err := lab.ScheduleOf(ctx, jobs...)
	if err != nil {
		return "", err
	}
	if most := schedule.MostAtOnce(); most != places {
		return "", fmt.Errorf("%d tasks ran at once, in %d places", most, places)
	}
	rounds := time.Duration((tasks + places - 1) / places)
	return fmt.Sprintf("%d tasks filled their shares, %d at once, and none ran out of memory; %s against the ideal %s, with handovers of %s",
		len(schedule.Ends), places, lab.Brief(schedule.Ends[tasks-1].Sub(began)), rounds*taskTime, lab.Brief(lab.Median(schedule.Handovers(places)))), nil
}
