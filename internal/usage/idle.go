package usage

import (
	"cmp"
	"math"
	"slices"
	"time"
)

const (
	// idleBelow is the mean, in percent, under which a task does next to nothing.
	idleBelow = 5
	// longPause is longer than a job takes to load its data or write a checkpoint.
	longPause = time.Hour
)

// Work is how much of a run's time with a share was spent computing, as a mean over its cards.
type Work struct {
	Measured time.Duration `json:"measured_ns"`
	Worked   time.Duration `json:"worked_ns"`
	// Pause is the measured time since it last computed on any card, or got its share.
	Pause time.Duration `json:"pause_ns"`
}

// with adds what the watchdog has seen since the readings before.
func (w Work) with(before map[string]Reading, holds []Holding) Work {
	if len(holds) == 0 {
		w.Pause = 0
		return w
	}
	cards, paused, worked := time.Duration(len(holds)), time.Duration(math.MaxInt64), false
	for _, h := range holds {
		if was := before[h.UUID]; was.Since.Equal(h.Since) {
			h.Measured, h.Worked = h.Measured-was.Measured, h.Worked-was.Worked
		}
		w.Measured, w.Worked = w.Measured+h.Measured/cards, w.Worked+h.Worked/cards
		paused, worked = min(paused, h.Measured), worked || h.Worked > 0
	}
	if w.Pause += paused; worked {
		w.Pause = 0
	}
	return w
}

// Busy is the mean in percent. It is nil unless most of the time was measured, as the rest may have been unlike it.
func (m Meter) Busy() *int {
	if m.Work.Measured <= (&Record{Spans: m.Spans}).held()/2 {
		return nil
	}
	return new(int(math.Round(100 * m.Work.Worked.Seconds() / m.Work.Measured.Seconds())))
}

// Idler is a task that holds memory and does next to nothing with it.
type Idler struct {
	Group
	// Busy and Booked are those of its measured runs in the window.
	Busy   int     `json:"busy_percent"`
	Booked float64 `json:"booked_gib_hours"`
	// Pause is for how long a run that goes on has done nothing, if that is long. Otherwise it is 0.
	Pause float64 `json:"pause_seconds"`
}

// diligence is how one task uses its time on the cards.
type diligence struct {
	// worked and held are in seconds, and booked in GiB-hours.
	worked, held, booked float64
	pause                time.Duration
	// latestBusy is that of the latest run, so that a job that has been mended is not named.
	latest     time.Time
	latestBusy int
}

func (d *diligence) add(r *Record, p part) {
	if r.Busy == nil {
		return
	}
	// A brief run may have ended before its work began, or between two readings.
	if r.held() < settled && *r.Busy < idleBelow {
		return
	}
	d.worked, d.held, d.booked = d.worked+p.held*float64(*r.Busy)/100, d.held+p.held, d.booked+p.booked
	if r.Outcome == Running && r.Pause >= longPause {
		d.pause = max(d.pause, r.Pause)
	}
	if started := r.Key.started(); started.After(d.latest) {
		d.latest, d.latestBusy = started, *r.Busy
	}
}

// idlers starts with the task that booked most.
func idlers(tasks map[taskName]*habit) []Idler {
	all := []Idler{}
	for name, h := range tasks {
		d := h.diligence
		if d.held == 0 {
			continue
		}
		if busy := int(math.Round(100 * d.worked / d.held)); d.pause > 0 || max(busy, d.latestBusy) < idleBelow {
			all = append(all, Idler{Group{Namespace: name.namespace, Job: name.job, Task: name.task}, busy, d.booked, d.pause.Seconds()})
		}
	}
	slices.SortFunc(all, func(a, b Idler) int { return cmp.Or(cmp.Compare(b.Booked, a.Booked), a.compare(b.Group)) })
	return all[:min(len(all), maxAdvice)]
}
