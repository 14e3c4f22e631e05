package usage

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

const (
	keptPeaks = 32
	// maxPeakTasks bounds the memory on a node whose jobs all have names of their own.
	maxPeakTasks = 20_000
	// tooBrief is a run that Nomad stopped before its peak could mean anything.
	tooBrief = time.Second
)

// RecentPeaks returns the measured peaks of a task's latest 32 runs that have ended, newest last.
// The job is the parent of a dispatched or periodic one. It touches only memory, and is nil on a nil Store.
func (s *Store) RecentPeaks(namespace, job, task string) (all []size.MiB) {
	if s == nil {
		return nil
	}
	s.peaks.mu.Lock()
	defer s.peaks.mu.Unlock()
	recent := s.peaks.byTask[taskName{namespace, job, task}]
	all = slices.Grow(all, len(recent))
	for _, p := range recent {
		all = append(all, p.size)
	}
	return all
}

type taskName struct{ Namespace, Job, Task string }

func (n taskName) group() Group { return Group{Namespace: n.Namespace, Job: n.Job, Task: n.Task} }

type peak struct {
	run Key
	// ended is in Unix nanoseconds.
	ended int64
	size  size.MiB
}

// peaks takes runs in any order, and any number of times.
type peaks struct {
	mu     sync.Mutex
	byTask map[taskName][]peak
}

func (p *peaks) add(r *Record) {
	if r.Peak == nil || r.Outcome == Running || r.Outcome == Stopped && r.held() < tooBrief {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.byTask == nil {
		p.byTask = map[taskName][]peak{}
	}
	name, latest := taskName{r.Namespace, r.Job, r.Task}, peak{r.Key, r.Until.UnixNano(), *r.Peak}
	list := slices.DeleteFunc(p.byTask[name], func(old peak) bool { return old.run == r.Key })
	at := len(list)
	for at > 0 && list[at-1].ended > latest.ended {
		at--
	}
	list = slices.Insert(list, at, latest)
	p.byTask[name] = slices.Delete(list, 0, max(0, len(list)-keptPeaks))
	if len(p.byTask) > maxPeakTasks {
		p.dropIdlest()
	}
}

// dropIdlest drops a quarter of the tasks, so that it is seldom needed. The caller holds p.mu.
func (p *peaks) dropIdlest() {
	ends := make([]int64, 0, len(p.byTask))
	for _, list := range p.byTask {
		ends = append(ends, list[len(list)-1].ended)
	}
	slices.Sort(ends)
	maps.DeleteFunc(p.byTask, func(_ taskName, list []peak) bool { return list[len(list)-1].ended <= ends[len(ends)/4] })
}

// forget drops the runs that ended before then.
func (p *peaks) forget(before time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for name, list := range p.byTask {
		if p.byTask[name] = slices.DeleteFunc(list, func(old peak) bool { return old.ended < before.UnixNano() }); len(p.byTask[name]) == 0 {
			delete(p.byTask, name)
		}
	}
}
