package usage

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

const (
	maxAdvice = 10
	// settled is how long a run that has not succeeded must have lasted, for its peak to say what the task needs.
	settled = 10 * time.Minute
)

// Advice is for a task that books far more than it uses.
type Advice struct {
	Group
	// Share is that of its latest run.
	Share  size.MiB `json:"share_mib"`
	Peak   size.MiB `json:"peak_mib"`
	Enough size.MiB `json:"enough_mib"`
	// Saves is what the smaller share would have left to others in the window.
	Saves float64 `json:"saves_gib_hours"`
	// Write is the line for the jobspec, and Block is where it goes.
	Write string `json:"write"`
	Block string `json:"block"`
}

// habit is how one task books and uses its cards.
type habit struct {
	need
	diligence diligence
	// proven is true once a run has gone far enough to judge by.
	proven bool
	// booked is in GiB-hours, and perMiB is what each MiB of share added to that.
	booked, perMiB float64
	// share and devices are those of the latest run, so that a job that has been mended gets no advice.
	latest  time.Time
	share   size.MiB
	devices int
}

func (h *habit) add(r *Record, p part) {
	if r.Share == 0 {
		return
	}
	h.need.add(r)
	h.diligence.add(r, p)
	h.proven = h.proven || r.Peak != nil && (r.Outcome == Succeeded || r.held() >= settled)
	h.booked, h.perMiB = h.booked+p.booked, h.perMiB+p.booked/float64(r.Share)
	if started := r.Key.started(); started.After(h.latest) {
		h.latest, h.share, h.devices = started, r.Share, r.Devices
	}
}

// advise starts with the task that would save most.
func advise(tasks map[taskName]*habit) []Advice {
	all := []Advice{}
	for name, h := range tasks {
		if !h.proven || !h.known() {
			continue
		}
		a := Advice{Group: Group{Namespace: name.namespace, Job: name.job, Task: name.task}, Share: h.share, Peak: h.peak, Enough: h.enough}
		a.Block, a.Write = "gpu", fmt.Sprintf(`memory = "%gGiB"`, float64(a.Enough)/float64(size.GiB))
		if h.devices > 0 {
			each := max(1, h.share/size.MiB(h.devices))
			a.Enough = a.Enough.RoundUp(each)
			a.Block, a.Write = "device", fmt.Sprintf("count = %d", a.Enough/each)
		}
		// Less than a third of the share, or than 1 GiB, is not worth an edit.
		if spare := a.Share - a.Enough; spare >= max(a.Share/3, size.GiB) {
			a.Saves = max(0, h.booked-h.perMiB*float64(a.Enough))
			all = append(all, a)
		}
	}
	slices.SortFunc(all, func(a, b Advice) int { return cmp.Or(cmp.Compare(b.Saves, a.Saves), a.compare(b.Group)) })
	return all[:min(len(all), maxAdvice)]
}
