package enforcer

import (
	"time"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/limiter"
)

// This file is the rule for gpu.compute: whose launches are held, and for what part of the time.

const (
	// leastBusy is the percent of the time from which work that only the card tells of makes a tenant busy.
	leastBusy = 3
	// leastForeignBusy is the same for foreign processes. A desktop at rest has less.
	leastForeignBusy = 10
	// disbelievedAfter is how many readings in a row must show no work before a limiter's word no longer counts.
	disbelievedAfter = 3
	// pacedFor is how long a task with a percent keeps its queue short after a neighbour was busy. A short queue costs it speed.
	pacedFor = 10 * time.Second
	// gain is how much of a reading's error is corrected at once. A reading is up to two seconds old, so more would swing.
	gain = 0.4
)

// worker is one tenant of a card.
type worker struct {
	// part is as Turns.Compute.
	part *float64
	// atWorkUntil is when its limiter's word lapses.
	atWorkUntil time.Time
	// unannounced is true if the card last showed work that its limiter had not told of.
	unannounced bool
	// unsampled is work that its limiter has told of, and the card has yet to.
	unsampled time.Duration
	// emptyReadings counts those in a row that showed no work, though its limiter told of some.
	emptyReadings int
	// now is the time since the last reading, and before the time up to it. A card's sample lies within the two.
	now, before span

	// due is its part of the time while it is busy and a neighbour is too. It is 0 at other times.
	due float64
	// crowdedAt is when a neighbour was last busy.
	crowdedAt time.Time
	// correction is added to the part of the time in which it is held.
	correction float64
	turn       limiter.Turn
}

// span is the time between two readings.
type span struct {
	length, atWork time.Duration
	// contested is the time in which the worker had something due.
	contested time.Duration
}

func (w *worker) isIdler() bool { return w.part != nil && *w.part == 0 }

func (w *worker) isBusy(now time.Time) bool {
	return w.unannounced || now.Before(w.atWorkUntil) && w.emptyReadings < disbelievedAfter
}

// count adds a time in which nothing changed.
func (w *worker) count(from, until time.Time) {
	length := until.Sub(from)
	w.now.length += length
	if w.atWorkUntil.After(from) {
		w.now.atWork += length
	}
	if w.due > 0 {
		w.now.contested += length
	}
}

// read takes the card's figure for the worker, which is nil if there is none.
func (w *worker) read(busy *gpu.Busy) {
	now, before := w.now, w.before
	w.now, w.before = span{}, now
	if busy == nil {
		w.unannounced, w.emptyReadings, w.correction = false, 0, 0
		return
	}
	// The limiter's word comes first, so it is kept until the card's figure has caught up.
	balance := w.unsampled + now.atWork - now.length/100*time.Duration(busy.Kernels)
	w.unannounced, w.unsampled = busy.Kernels >= leastBusy && -balance >= now.length/100*leastBusy, min(max(0, balance), now.atWork+before.atWork)
	if busy.Any == 0 && now.atWork > now.length/2 && w.turn.Held == 0 {
		w.emptyReadings++
	} else {
		w.emptyReadings = 0
	}
	// Only a sample that was contested throughout says whether the worker gets what is due.
	if w.due > 0 && (now.contested+before.contested)*10 >= (now.length+before.length)*9 {
		w.correction += gain * (float64(busy.Kernels)/100 - w.due)
	} else {
		w.correction /= 2
	}
}

// divide sets each worker's turn. An "idle" task gives way to all others, and nobody gives way to it.
func divide(workers []*worker, foreignBusy bool, now time.Time) {
	// A task with no bound asks for the whole card.
	var busy, asked float64
	if foreignBusy {
		busy, asked = 1, 1
	}
	bounded, heeded := 0, 0
	for _, w := range workers {
		if w.part != nil {
			bounded++
		}
		if w.isIdler() {
			continue
		}
		if heeded++; w.isBusy(now) {
			busy, asked = busy+1, asked+w.asks()
		}
	}
	for _, w := range workers {
		w.due, w.turn = 0, limiter.Turn{Watched: bounded > 0 && len(workers) > 1 && !w.isIdler()}
		switch {
		case w.part == nil:
		case w.isIdler():
			w.turn.Paced = heeded > 0 || foreignBusy
			w.turn.Idle = w.turn.Paced
			if busy > 0 {
				w.turn.Held = 1
			}
		case w.isBusy(now):
			w.pace(now, busy-1, asked-*w.part)
			if busy > 1 {
				w.due = w.dueBeside(asked - *w.part)
			}
		default:
			w.pace(now, busy, asked)
		}
	}
}

func (w *worker) asks() float64 {
	if w.part == nil {
		return 1
	}
	return *w.part
}

// dueBeside is its part, scaled up if the busy tasks' parts would leave some of the card's time unused.
func (w *worker) dueBeside(othersAsk float64) float64 { return *w.part / min(1, *w.part+othersAsk) }

// pace sets the turn of a task with a percent. While its launches pass, it has one time slice for each of its neighbours'.
func (w *worker) pace(now time.Time, busyNeighbours, othersAsk float64) {
	if busyNeighbours == 0 {
		w.turn.Paced = now.Sub(w.crowdedAt) < pacedFor
		return
	}
	w.crowdedAt, w.turn.Paced, w.turn.Watched = now, true, true
	held := max(0, 1-w.dueBeside(othersAsk)*(busyNeighbours+1))
	w.correction = min(max(w.correction, -held), 1-held)
	w.turn.Held = held + w.correction
}
