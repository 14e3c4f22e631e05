package enforcer

import (
	"cmp"
	"time"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// keptNotes bounds a task's record. It is for each card.
const keptNotes = 32

// A Note is a time in which others left a tenant less than its share. Notes are
// all that blame needs, so with them the next watchdog can carry on from this one.
type Note struct {
	From time.Time `json:"from"`
	// Until is zero if it has not ended.
	Until time.Time `json:"until"`
	// Own is the tenant's use then.
	Own       size.MiB     `json:"own_mib"`
	Culprit   Culprit      `json:"culprit"`
	Offenders []model.Task `json:"offenders"`
}

// Notes lists the latest on each card.
func (w *Watch) Notes() (notes []Note) {
	for on := range w.locked("") {
		notes = append(notes, on.history.notes(on.sampler.uuid)...)
	}
	return notes
}

// notes makes one of each run of periods with a shortage, and names its worst culprit.
func (h history) notes(card string) (notes []Note) {
	inRun := false
	for _, p := range h {
		if p.shortage == nil || p.over {
			inRun = false
			continue
		}
		if !inRun {
			notes, inRun = append(notes, Note{From: p.from, Own: p.own}), true
		}
		n := &notes[len(notes)-1]
		n.Until, n.Offenders = p.until, union(n.Offenders, p.shortage.offenders)
		if p.shortage.culprit.weight() >= n.Culprit.weight() {
			n.Culprit = p.shortage.culprit
		}
		n.Culprit.Card = card
	}
	if inRun {
		notes[len(notes)-1].Until = time.Time{}
	}
	return notes[max(0, len(notes)-keptNotes):]
}

// historyOn is what the tenant's earlier watchdog saw on a card: nothing wrong, but for its notes.
func (t Tenant) historyOn(card string, now time.Time) (h history) {
	if !t.WatchedSince.IsZero() {
		h = history{{from: t.WatchedSince, until: now, left: t.Grant.Share}}
	}
	for _, n := range t.Notes {
		if n.Culprit.Card == card {
			h = append(h, period{from: n.From, until: cmp.Or(n.Until, now), own: n.Own, alive: n.Own > 0, shortage: &shortage{n.Culprit, n.Offenders}})
		}
	}
	return h
}
