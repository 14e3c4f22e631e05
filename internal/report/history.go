package report

import (
	"strings"
	"time"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/size"
)

const (
	formatVersion = 1
	// maxPoints leaves each point at least one pixel of the chart.
	maxPoints = 512
	// maxEvents is how many of the latest attempts, and of verdicts, are kept.
	maxEvents = 50
	// maxText, in bytes, is above every sentence that the driver writes.
	maxText = 1000
	// firstStep is the watchdog's pace, so a short task loses no reading.
	firstStep = 50 * time.Millisecond
)

// history is the JSON file. Its size is bounded whatever is added to it.
type history struct {
	Version int    `json:"version"`
	Job     string `json:"job"`
	Task    string `json:"task"`
	Alloc   string `json:"alloc_id"`
	// From and Until are the first and last moments recorded.
	From  time.Time `json:"from,omitzero"`
	Until time.Time `json:"until,omitzero"`
	// Peak is nil when the task was never measured.
	Peak *size.MiB `json:"peak_mib"`
	// The counts include entries that have been dropped from the lists.
	AttemptCount int       `json:"attempt_count"`
	Attempts     []attempt `json:"attempts"`
	VerdictCount int       `json:"verdict_count"`
	Verdicts     []verdict `json:"verdicts"`
	// StepMillis is the most time that one point covers.
	StepMillis int64   `json:"step_ms"`
	Points     []point `json:"points"`
}

type attempt struct {
	Number    int       `json:"number"`
	Started   time.Time `json:"started"`
	Ended     time.Time `json:"ended,omitzero"`
	ExitCode  *int      `json:"exit_code"`
	Cards     []string  `json:"cards"`
	Share     size.MiB  `json:"share_mib"`
	CardTotal size.MiB  `json:"card_total_mib"`
	Peak      *size.MiB `json:"peak_mib"`
}

type verdict struct {
	Time    time.Time           `json:"time"`
	Kind    control.VerdictKind `json:"kind"`
	Message string              `json:"message"`
}

// point holds the highest readings of one step, so thinning keeps every peak.
type point struct {
	// From and Until are the step's first and last readings, in Unix milliseconds.
	From  int64    `json:"from_ms"`
	Until int64    `json:"until_ms"`
	Task  size.MiB `json:"task_mib"`
	// Card counts the task and everything else. The peaks of the two, kept
	// apart, could add up to more than the card ever held.
	Card size.MiB `json:"card_mib"`
	// Share is the task's share at its highest reading.
	Share size.MiB `json:"share_mib"`
}

func newHistory(s Subject) history {
	return history{
		Version: formatVersion, Job: clip(s.Job), Task: clip(s.Task), Alloc: clip(s.Alloc),
		Attempts: []attempt{}, Verdicts: []verdict{}, Points: []point{}, StepMillis: firstStep.Milliseconds(),
	}
}

// running returns the attempt that has not ended, if there is one.
func (h *history) running() *attempt {
	if n := len(h.Attempts); n > 0 && h.Attempts[n-1].ExitCode == nil {
		return &h.Attempts[n-1]
	}
	return nil
}

func (h *history) begin(a attempt) {
	if n := len(h.Attempts); n > 0 && h.Attempts[n-1].Number == a.Number && h.Attempts[n-1].Started.Equal(a.Started) {
		return // told again by a restarted driver
	}
	h.cover(a.Started)
	h.AttemptCount++
	h.Attempts = keepLatest(h.Attempts, a)
}

func (h *history) end(at time.Time, exitCode int) {
	if a := h.running(); a != nil {
		h.cover(at)
		a.Ended, a.ExitCode = at.UTC(), &exitCode
	}
}

func (h *history) judge(v verdict) {
	h.cover(v.Time)
	h.VerdictCount++
	h.Verdicts = keepLatest(h.Verdicts, v)
}

func (h *history) sample(at time.Time, own, others size.MiB) {
	h.cover(at)
	h.Peak = higher(h.Peak, own)
	p := point{From: at.UnixMilli(), Until: at.UnixMilli(), Task: own, Card: own + max(others, 0)}
	if a := h.running(); a != nil {
		a.Peak, p.Share = higher(a.Peak, own), a.Share
	}
	h.Points = addPoint(h.Points, p, h.StepMillis)
	for len(h.Points) > maxPoints {
		h.StepMillis *= 2
		thinned := h.Points[:0]
		for _, p := range h.Points {
			thinned = addPoint(thinned, p, h.StepMillis)
		}
		h.Points = thinned
	}
}

// addPoint merges p into the last point unless it falls in a later step, which
// also keeps the points in order when the clock is set back.
func addPoint(points []point, p point, step int64) []point {
	if len(points) == 0 || p.From/step > points[len(points)-1].From/step {
		return append(points, p)
	}
	last := &points[len(points)-1]
	if p.Task > last.Task {
		last.Task, last.Share = p.Task, p.Share
	}
	last.Until, last.Card = max(last.Until, p.Until), max(last.Card, p.Card)
	return points
}

func (h *history) cover(at time.Time) {
	at = at.UTC()
	if h.From.IsZero() || at.Before(h.From) {
		h.From = at
	}
	if at.After(h.Until) {
		h.Until = at
	}
}

// higher never writes through peak, which a copy being saved may share.
func higher(peak *size.MiB, reading size.MiB) *size.MiB {
	if peak != nil && *peak >= reading {
		return peak
	}
	return new(reading)
}

func keepLatest[T any](list []T, item T) []T {
	list = append(list, item)
	return list[max(0, len(list)-maxEvents):]
}

func clip(text string) string {
	if len(text) > maxText {
		return strings.ToValidUTF8(text[:maxText], "") + "…"
	}
	return text
}
