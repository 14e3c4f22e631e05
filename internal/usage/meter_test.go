package usage

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/size"
)

const day = 24 * time.Hour

func holding(r Reading) Activity { return Activity{Holds: []Holding{{"a", 8 * size.GiB, r}}} }

// steady is the reading of a watch that has seen the same use throughout.
func steady(since, now time.Time, used size.MiB) Reading {
	return Reading{Since: since, MiBSeconds: float64(used) * now.Sub(since).Seconds(), Used: used}
}

func usedBy(m Meter) (used float64) {
	for _, s := range m.Spans {
		used += s.Cards[0].Used
	}
	return used
}

func TestTimeThatNoWatchSawCountsAtTheNearestKnownUse(t *testing.T) {
	hour := func(n int64) time.Time { return time.Unix(1e9+3600*n, 0) }
	first := Meter{At: hour(0)}.Advance(hour(1), holding(steady(hour(0), hour(1), 1024)))
	for name, c := range map[string]struct {
		before Meter
		after  Reading
		want   float64
	}{
		"the same watch":           {first, Reading{Since: hour(0), MiBSeconds: 5 * 1024 * 3600}, 5},
		"a new driver's watch":     {first, steady(hour(2), hour(3), 4096), 1 + 1 + 4},
		"no sample yet":            {first, Reading{}, 3},
		"a watch after the end":    {first, steady(hour(4), hour(4), 0), 3},
		"nothing was saved before": {Meter{At: hour(0)}, steady(hour(2), hour(3), 4096), 12},
	} {
		must.InDelta(t, c.want, usedBy(c.before.Advance(hour(3), holding(c.after))), 1e-9, must.Sprint(name))
	}
	must.InDelta(t, 1, usedBy(first), 1e-9, must.Sprint("a meter was changed in place"))
	must.Eq(t, first, first.Advance(hour(-1), holding(Reading{})), must.Sprint("a clock that is set back counts"))
}

func TestASaveDuringAWatchsFirstSampleCountsNoTimeTwice(t *testing.T) {
	hour := func(n int64) time.Time { return time.Unix(1e9+3600*n, 0) }
	m := Meter{At: hour(0)}.Advance(hour(1), holding(steady(hour(0), hour(1), 1024)))
	// A new driver's first sample has begun at hour 2, and is not in yet.
	m = m.Advance(hour(3), holding(Reading{}))
	m = m.Advance(hour(4), holding(steady(hour(2), hour(4), 1024)))
	must.InDelta(t, 4, usedBy(m), 1e-9)
}

func TestAWindowSeesTheRecentPartOfAMonthOldService(t *testing.T) {
	now := time.Now()
	began := now.Add(-30 * day)
	m, r := Meter{At: began}, Reading{Since: began}
	for at := began.Add(10 * time.Minute); !at.After(now); at = at.Add(10 * time.Minute) {
		if r.Used = 1024; now.Sub(at) < 2*day {
			r.Used = 6144
		}
		r.MiBSeconds += float64(r.Used) * 600
		m = m.Advance(at, holding(r))
	}
	must.Len(t, maxSpans, m.Spans)
	service := Record{Key: KeyOf("s", began), Until: m.At, Spans: m.Spans, Peak: &r.Used}
	for window, used := range map[time.Duration]float64{time.Hour: 6, day: 6 * 24, 7 * day: 6*48 + 5*24, 60 * day: 6*48 + 28*24} {
		total := reportOf(t, Query{Since: window, By: "job"}, service).Total
		must.InDelta(t, 8*min(window, 30*day).Hours(), total.Booked, 0.01)
		must.InDelta(t, used, *total.Used, 0.01)
	}
}

func TestARunThatYieldsAllDayKeepsItsSumsInASmallRecord(t *testing.T) {
	m := Meter{At: time.Now().Add(-day)}
	for range 500 {
		m = m.Advance(m.At.Add(time.Minute), Activity{Waiting: true})
		m = m.Advance(m.At.Add(time.Minute), holding(Reading{}))
	}
	must.Len(t, maxSpans, m.Spans)
	total := reportOf(t, Query{Since: 2 * day, By: "job"}, Record{Until: m.At, Spans: m.Spans}).Total
	must.InDelta(t, 500*60, total.Waited, 1e-6)
	must.InDelta(t, 8*500.0/60, total.Booked, 1e-6)
	must.Nil(t, total.Used)
}
