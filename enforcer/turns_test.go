package enforcer

import (
	"errors"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/limiter"
	"github.com/gpushare/gpushare/internal/testbed/bubble"
)

var idle = new(0.0)

// sharedCard has a process for each tenant, whose pid is its place plus one, and a foreign process.
type sharedCard struct {
	watchdog *Watchdog
	watches  []*Watch
	turns    []limiter.Turn
	activity gpu.Activity
	err      error
	leaving  bool
}

const foreignPID = 9

func shareCard(t *testing.T, parts ...*float64) *sharedCard {
	c := &sharedCard{turns: make([]limiter.Turn, len(parts))}
	cards := &workingCards{processesOf(foreignPID), func(string) (gpu.Activity, error) { return c.activity, c.err }}
	c.watchdog = healthyWatchdog(t, cards)
	for i, part := range parts {
		cards.processes = append(cards.processes, processesOf(i+1)...)
		watch := c.watchdog.Watch(tenantOn([]string{"A"}, i+1))
		watch.TakeTurns(Turns{Compute: part, Leaving: func() bool { return c.leaving }, Tell: func(turn limiter.Turn) { c.turns[i] = turn }})
		c.watches = append(c.watches, watch)
	}
	return c
}

// pass lets a second go by, in which these tenants say that they work. The card then shows the activity.
func (c *sharedCard) pass(activity gpu.Activity, atWork ...int) {
	for _, i := range atWork {
		c.watches[i].SetAtWork(true)
	}
	time.Sleep(time.Second)
	c.activity = activity
	readOnce(c.watchdog, "A")
}

func TestTurnsOfBusyTasks(t *testing.T) {
	for name, c := range map[string]struct {
		parts []*float64
		held  []float64
	}{
		"no bounds":                       {[]*float64{nil, nil}, []float64{0, 0}},
		"a quarter":                       {[]*float64{new(0.25), nil}, []float64{0.5, 0}},
		"a quarter of three":              {[]*float64{new(0.25), nil, nil}, []float64{0.25, 0, 0}},
		"more than its time slices":       {[]*float64{new(0.75), nil}, []float64{0, 0}},
		"two quarters leave nothing idle": {[]*float64{new(0.25), new(0.25)}, []float64{0, 0}},
		"and keep their proportion":       {[]*float64{new(0.1), new(0.3)}, []float64{0.5, 0}},
		"nobody gives way to idle":        {[]*float64{new(0.25), idle}, []float64{0, 1}},
		"two idle tasks":                  {[]*float64{idle, idle}, []float64{0, 0}},
	} {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				card := shareCard(t, c.parts...)
				for _, w := range card.watches {
					w.SetAtWork(true)
				}
				for i, turn := range card.turns {
					must.InDelta(t, c.held[i], turn.Held, 1e-9)
					must.False(t, c.parts[i] == nil && turn.Paced)
				}
			})
		})
	}
}

func TestNobodyIsWatchedOrPacedWithoutCause(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		for _, parts := range [][]*float64{{nil, nil}, {idle}, {new(0.25)}} {
			card := shareCard(t, parts...)
			card.pass(inKernels(map[int]int{1: 100, foreignPID: leastForeignBusy - 1}), 0)
			must.Eq(t, make([]limiter.Turn, len(parts)), card.turns)
		}
	})
}

func TestAQuarterQueuesFreelyBesideAQuietNeighbour(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		card := shareCard(t, new(0.25), nil)
		card.pass(inKernels(map[int]int{1: 50, 2: 50}), 0, 1)
		card.watches[1].SetAtWork(false)
		for range pacedFor / time.Second {
			must.True(t, card.turns[0].Paced)
			card.pass(inKernels(map[int]int{1: 100}), 0)
		}
		must.False(t, card.turns[0].Paced)
	})
}

func TestIdleFollowsTheLimitersWordAndNotTheLateCard(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		card := shareCard(t, idle, nil)
		must.Eq(t, []limiter.Turn{{Paced: true, Idle: true}, {Watched: true}}, card.turns)
		card.pass(nil, 1)
		must.Eq(t, 1, card.turns[0].Held)
		card.watches[1].SetAtWork(false)
		must.Eq(t, 0, card.turns[0].Held)
		card.pass(inKernels(map[int]int{2: 100}))
		must.Eq(t, 0, card.turns[0].Held, must.Sprint("that is the work of which it told"))
		card.pass(inKernels(map[int]int{2: 30}))
		must.Eq(t, 1, card.turns[0].Held, must.Sprint("it did not tell of this"))
		card.pass(nil)
		must.Eq(t, 0, card.turns[0].Held)
	})
}

func TestNobodyGivesWayToVideo(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		card := shareCard(t, idle, nil)
		card.pass(gpu.Activity{2: {Any: 90}, foreignPID: {Any: 90}})
		must.Eq(t, 0, card.turns[0].Held)
	})
}

func TestAHoldEnds(t *testing.T) {
	for name, end := range map[string]func(*sharedCard){
		"the neighbour leaves": func(c *sharedCard) { c.watches[1].End() },
		"its word is not repeated": func(c *sharedCard) {
			c.err = errors.ErrUnsupported
			for range limiter.TurnLasts / time.Second {
				c.pass(nil)
			}
		},
		"the card belies its word": func(c *sharedCard) {
			for range disbelievedAfter {
				c.pass(nil, 1)
			}
		},
		"the held task must save its work": func(c *sharedCard) { c.leaving = true; c.pass(inKernels(map[int]int{2: 100}), 1) },
	} {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				card := shareCard(t, idle, nil)
				for range 10 {
					card.pass(inKernels(map[int]int{2: 100}), 1)
					must.Eq(t, 1, card.turns[0].Held)
				}
				end(card)
				must.Eq(t, 0, card.turns[0].Held)
			})
		})
	}
}

// While its launches pass, a task gets another part of the card than the rule assumes if it, or its neighbour, has several processes.
func TestAQuarterSettlesThoughTheCardIsLate(t *testing.T) {
	for _, whilePassing := range []float64{0.3, 0.5, 0.75, 0.95} {
		bubble.Test(t, func(t *testing.T) {
			card, late := shareCard(t, new(0.25), nil), 100
			for second := range 60 {
				got := int(100 * whilePassing * (1 - card.turns[0].Held))
				card.pass(inKernels(map[int]int{1: late, 2: 100 - late}), 0, 1)
				if late = got; second > 10 {
					must.Between(t, 20, got, 30, must.Sprint(whilePassing, " at ", second))
				}
			}
		})
	}
}
