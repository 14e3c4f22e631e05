package usage

import (
	"math"

	"github.com/gpushare/gpushare/internal/size"
)

// sum is Figures in the making. One run makes a sum too, so runs and nodes add up by the same code.
type sum struct {
	Booked, Used, Waited float64
	Need                 need
	Yields               int
	Outcomes             [len(Outcomes)]int
	// Busy is the time that the runs were busy, of the time Watched for it.
	Busy, Watched float64
}

func sumOf(r *Record, p part) sum {
	s := sum{Booked: p.booked, Used: p.used, Waited: p.waited, Need: needOf(r), Yields: r.Yields}
	s.Outcomes[r.Outcome] = 1
	if r.Busy != nil {
		s.Busy, s.Watched = p.held*float64(*r.Busy)/100, p.held
	}
	return s
}

func (s *sum) add(more *sum) {
	s.Booked, s.Used, s.Waited, s.Yields = s.Booked+more.Booked, s.Used+more.Used, s.Waited+more.Waited, s.Yields+more.Yields
	s.Busy, s.Watched = s.Busy+more.Busy, s.Watched+more.Watched
	s.Need.add(more.Need)
	for outcome := range s.Outcomes {
		s.Outcomes[outcome] += more.Outcomes[outcome]
	}
}

func (s *sum) figures() Figures {
	f := Figures{Booked: s.Booked, Waited: s.Waited, Yields: s.Yields, Outcomes: map[string]int{}}
	for outcome, runs := range s.Outcomes {
		if f.Runs += runs; runs > 0 {
			f.Outcomes[Outcomes[outcome]] = runs
		}
	}
	if s.Need.Measured {
		f.Used, f.Peak = new(s.Used), new(s.Need.Peak)
	}
	if s.Need.known() {
		f.Enough = new(s.Need.Enough)
	}
	if s.Watched > 0 {
		f.Busy = new(int(math.Round(100 * s.Busy / s.Watched)))
	}
	return f
}

const (
	// headroom is for framework caps, which keep more back for the CUDA context than it takes.
	headroom size.MiB = 512
	// shareStep keeps advice to round figures.
	shareStep size.MiB = 256
)

// need is what some runs show of the share that they take.
type need struct {
	Measured bool
	// TooLittle is the most that a run had when it ran short, which says only that it needs more.
	Peak, Enough, TooLittle size.MiB
}

func needOf(r *Record) (n need) {
	if r.Peak != nil {
		n.Peak, n.Measured = *r.Peak, true
	}
	if r.Outcome == ShareExceeded || r.Outcome == OutOfMemory {
		n.TooLittle = max(n.Peak, r.Share)
	} else if n.Measured {
		n.Enough = (n.Peak + n.Peak/10 + headroom).RoundUp(shareStep)
		if n.Peak <= r.Share {
			n.Enough = min(n.Enough, r.Share) // it did do
		}
	}
	return n
}

func (n *need) add(more need) {
	*n = need{n.Measured || more.Measured, max(n.Peak, more.Peak), max(n.Enough, more.Enough), max(n.TooLittle, more.TooLittle)}
}

func (n *need) known() bool { return n.Enough > n.TooLittle }
