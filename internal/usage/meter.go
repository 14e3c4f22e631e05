package usage

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

const (
	// spanLength is how long a span grows while the run does the same thing.
	spanLength = time.Hour
	// maxSpans keeps the record of a service small, however long it lives and however often it yields.
	maxSpans = 48
)

// Span is a stretch of a run. A window that cuts it gets a part in proportion.
type Span struct {
	From  time.Time `json:"from"`
	Until time.Time `json:"until"`
	// Waited is the time in the queue, and Held the time with a share.
	Waited time.Duration `json:"waited_ns"`
	Held   time.Duration `json:"held_ns"`
	Cards  []CardUse     `json:"cards"`
}

// CardUse is what a span had of one card, in GiB-hours.
type CardUse struct {
	UUID   string  `json:"uuid"`
	Booked float64 `json:"booked"`
	Used   float64 `json:"used"`
}

// Activity is what a run is doing. One that pulls its image neither waits nor holds.
type Activity struct {
	Waiting bool
	Holds   []Holding
}

// Holding is a share of one card, and what the watchdog has seen of its use.
type Holding struct {
	UUID  string
	Share size.MiB
	Reading
}

// Reading is a watchdog's running total. It is zero before the first sample.
type Reading struct {
	// Since is when the total began. A new attempt or a new driver begins another.
	Since      time.Time `json:"since"`
	MiBSeconds float64   `json:"mib_seconds"`
	Used       size.MiB  `json:"used_mib"`
	// Measured is the time for which compute was measured, and Worked the busy part of that.
	Measured time.Duration `json:"measured_ns"`
	Worked   time.Duration `json:"worked_ns"`
}

// Meter counts a run as it goes on. It is saved with the task, and never changed in place.
type Meter struct {
	// At is how far it has counted.
	At    time.Time `json:"at"`
	Spans []Span    `json:"spans"`
	// Readings are those at that time, by card.
	Readings map[string]Reading `json:"readings"`
	Work     Work               `json:"work"`
}

// Advance counts the time from At until then as spent on this.
func (m Meter) Advance(until time.Time, doing Activity) Meter {
	// Spans are compared across processes, so only the wall clock counts. It may have been set back.
	m.At, until = m.At.Round(0), until.Round(0)
	if !until.After(m.At) {
		return m
	}
	span, length := Span{From: m.At, Until: until}, until.Sub(m.At)
	if doing.Waiting {
		span.Waited = length
	}
	readings := map[string]Reading{}
	for _, h := range doing.Holds {
		before := m.Readings[h.UUID]
		readings[h.UUID], span.Held = cmp.Or(h.Reading, before), length
		span.Cards = append(span.Cards, CardUse{h.UUID, gibHours(float64(h.Share) * length.Seconds()), gibHours(span.usedBetween(before, h.Reading))})
	}
	return Meter{At: until, Spans: extend(m.Spans, span), Readings: readings, Work: m.Work.with(m.Readings, doing.Holds)}
}

// usedBetween is in MiB-seconds. Time that no total covers, as around a driver's death, counts at the nearest known use.
func (s Span) usedBetween(before, after Reading) float64 {
	switch {
	case after.Since.IsZero() || !after.Since.Before(s.Until):
		return float64(cmp.Or(before.Used, after.Used)) * s.Until.Sub(s.From).Seconds()
	case after.Since.Equal(before.Since):
		return max(0, after.MiBSeconds-before.MiBSeconds)
	}
	meanAfter := after.MiBSeconds / s.Until.Sub(after.Since).Seconds()
	if after.Since.Before(s.From) {
		// Its first sample was under way at the last save, which has counted the time until then.
		return meanAfter * s.Until.Sub(s.From).Seconds()
	}
	return after.MiBSeconds + cmp.Or(float64(before.Used), meanAfter)*after.Since.Sub(s.From).Seconds()
}

func gibHours(mibSeconds float64) float64 {
	return mibSeconds / float64(size.GiB) / time.Hour.Seconds()
}

// extend keeps most detail near the end, where windows most often begin.
func extend(spans []Span, next Span) []Span {
	spans = append(slices.Clone(spans), next)
	last := len(spans) - 1
	if last > 0 && spans[last-1].alike(next) && next.Until.Sub(spans[last-1].From) <= spanLength {
		return join(spans, last-1)
	}
	if len(spans) <= maxSpans {
		return spans
	}
	blur := func(i int) float64 {
		return spans[i+1].Until.Sub(spans[i].From).Seconds() / next.Until.Sub(spans[i].From).Seconds()
	}
	least := 0
	for i := range last {
		if blur(i) < blur(least) {
			least = i
		}
	}
	return join(spans, least)
}

func (s Span) alike(other Span) bool {
	return (s.Waited > 0) == (other.Waited > 0) && slices.EqualFunc(s.Cards, other.Cards, func(a, b CardUse) bool { return a.UUID == b.UUID })
}

// join makes one span of that at i and the next.
func join(spans []Span, i int) []Span {
	a, b := spans[i], spans[i+1]
	both := Span{From: a.From, Until: b.Until, Waited: a.Waited + b.Waited, Held: a.Held + b.Held, Cards: slices.Clone(a.Cards)}
	for _, use := range b.Cards {
		both.Cards = addUse(both.Cards, use, 1)
	}
	return slices.Replace(spans, i, i+2, both)
}

// addUse adds a part of use to its card's sum.
func addUse(sums []CardUse, use CardUse, part float64) []CardUse {
	i := slices.IndexFunc(sums, func(c CardUse) bool { return c.UUID == use.UUID })
	if i < 0 {
		i, sums = len(sums), append(sums, CardUse{UUID: use.UUID})
	}
	sums[i].Booked += use.Booked * part
	sums[i].Used += use.Used * part
	return sums
}
