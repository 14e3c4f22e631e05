package node

import (
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/ledger"
)

const (
	// Nomad keeps ten events, so a waiter has a few updates at most, each after three times as long as the last.
	mostWaitUpdates = 3
	firstWaitUpdate = 3 * time.Second
)

// wait is a task's place in the queue, with the cards that it may use.
type wait struct {
	ledger.Waiter
	cards []control.Card
	// notes say why, if it has too few cards.
	notes []string
}

// waits has every waiter's, by its key.
func (n *Node) waits() map[string]wait { return n.waitsOf(func(string) bool { return true }) }

func (n *Node) waitOf(key string) (w wait, queued bool) {
	if w, queued = n.waitsOf(func(k string) bool { return k == key })[key]; !queued {
		w.Obstacle = ledger.Settling
	}
	return w, queued
}

func (n *Node) waitsOf(wanted func(key string) bool) map[string]wait {
	n.mu.Lock()
	defer n.mu.Unlock()
	var cards []control.Card
	waits := map[string]wait{}
	for _, waiter := range n.ledger.Queue(time.Now()) {
		if !wanted(waiter.ID) {
			continue
		}
		for _, c := range n.layout.Load().Cards[len(cards):] { // only for the first waiter
			cards = append(cards, n.cardStatus(c))
		}
		w := wait{Waiter: waiter, cards: slices.DeleteFunc(slices.Clone(cards), func(c control.Card) bool { return !slices.Contains(waiter.Cards, c.UUID) })}
		if len(w.cards) < w.Request.Count {
			w.notes = n.layout.Load().Notes
		}
		waits[w.ID] = w
	}
	return waits
}

// toldWait is what a task's last event about its wait said.
type toldWait struct {
	Place    int             `json:"place"`
	Obstacle ledger.Obstacle `json:"obstacle"`
	At       time.Time       `json:"at"`
	// Updates counts the events after the first.
	Updates int `json:"updates"`
}

// outdatedBy reports whether the news is worth an event. Reaching the head of the queue has one to spare, and is not put off.
func (told toldWait) outdatedBy(w ledger.Waiter, now time.Time) bool {
	if w.Obstacle == ledger.Settling {
		return false // it is most likely about to start
	}
	gap := firstWaitUpdate
	if w.Place == 1 && told.Place > 1 {
		return told.Updates <= mostWaitUpdates && now.Sub(told.At) >= gap
	}
	for range told.Updates {
		gap *= 3
	}
	return (w.Place != told.Place || w.Obstacle != told.Obstacle) && told.Updates < mostWaitUpdates && now.Sub(told.At) >= gap
}

func (t *Task) tellWait(w wait) {
	if t.ToldWaiting {
		t.Told.Updates++
		t.event(stillWaiting(w, t.who()))
	} else {
		t.event(waitingFor(w, t.who()))
	}
	t.ToldWaiting, t.Told.Place, t.Told.Obstacle, t.Told.At = true, w.Place, w.Obstacle, time.Now()
	t.save()
}
