package enforcer

import (
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/size"
)

// replay takes ann's view of a 24,256 MiB card through some samples.
func replay(samples ...snapshot) history {
	s, on := sampler{Watchdog: &Watchdog{config: testConfig}, capacity: 4*share + 256}, tenancy{Watch: &Watch{Tenant: ann}}
	for _, sample := range samples {
		s.record(&on, s.books.settle(sample))
	}
	return on.history
}

func TestBlame(t *testing.T) {
	const errorAt = 60000
	victim, hog, calm := proc(1, ann, 1000), proc(2, bob, 20000), proc(2, bob, 1000)
	full := []process{proc(3, tenant("c"), share), proc(4, tenant("d"), share), proc(5, tenant("e"), share)}
	byBob := Culprit{Task: bob.Task, Share: share, Used: 20000}

	for name, c := range map[string]struct {
		samples []snapshot
		settled bool
		want    finding
		culprit Culprit
	}{
		"a burst seen only just after the error": {
			samples: []snapshot{snap(0, 2000, victim, calm), snap(errorAt+40, 21000, hog)}, want: neighbour, culprit: byBob,
		},
		"a burst freed 19 s before a late error": {
			samples: []snapshot{snap(errorAt-19000, 21000, victim, hog), snap(errorAt-18900, 2000, victim, calm)}, want: neighbour, culprit: byBob,
		},
		"a burst that ended 21 s before": {
			samples: []snapshot{snap(errorAt-21000, 21000, victim, hog), snap(errorAt-20900, 2000, victim, calm)}, want: itself,
		},
		"a burst that began well after": {samples: []snapshot{snap(0, 2000, victim, calm), snap(errorAt+1500, 20000, hog)}, want: itself},
		"an offender that died, and whose memory lingers": {
			samples: []snapshot{snap(errorAt-400, 21000, victim, hog), snap(errorAt-300, 21000, victim)}, want: neighbour, culprit: byBob,
		},
		"a foreign process is named, not the memory it leaves": {
			samples: []snapshot{snap(errorAt-400, 21000, victim, proc(9, nil, 20000)), snap(errorAt-300, 21000, victim)},
			want:    neighbour, culprit: Culprit{PID: 9, Name: "python", Used: 20000},
		},
		"neighbours that only fill their shares": {samples: []snapshot{snap(errorAt, 19008, append(full, victim)...)}, want: itself},
		"a task that was itself over its share": {
			samples: []snapshot{snap(errorAt-100, 20000, victim, proc(2, bob, 19000)), snap(errorAt-50, 8000, proc(1, ann, 7000), calm)}, want: itself,
		},
		"its own lingering memory": {
			samples: []snapshot{snap(errorAt-50, 24000, append(full, proc(1, ann, share))...), snap(errorAt+50, 24000, full...)}, want: itself,
		},
		"unowned memory that came as it died may be its own": {
			samples: []snapshot{snap(errorAt-50, 18000, full...), snap(errorAt+10, 24000, full...)}, want: tooEarly,
		},
		"and was, if it goes": {
			samples: []snapshot{snap(errorAt-50, 18000, full...), snap(errorAt+10, 24000, full...), snap(errorAt+510, 18000, full...)}, want: itself,
		},
		"and was not, if it stays": {
			samples: []snapshot{snap(errorAt-50, 18000, full...), snap(errorAt+10, 24000, full...), snap(errorAt+2100, 24000, full...)},
			settled: true, want: neighbour, culprit: Culprit{Used: 6000},
		},
		"managed memory seen while it lived": {
			samples: []snapshot{snap(0, 1000, victim), snap(errorAt-20, 21000, victim)}, want: neighbour, culprit: Culprit{Used: 20000},
		},
		"no sample at all": {want: itself},
	} {
		t.Run(name, func(t *testing.T) {
			culprit, found := replay(c.samples...).blame(share, at(errorAt), c.settled)
			must.Eq(t, c.want, found)
			must.Eq(t, c.culprit, culprit)
		})
	}
}

func TestHistoryIsBoundedAndASteadyCardNeedsOneEntry(t *testing.T) {
	var steady, restless []snapshot
	for i := range 2 * longestHistory {
		steady = append(steady, snap(i*50, 1000+size.MiB(i), proc(1, ann, 1000+size.MiB(i))))
		restless = append(restless, snap(i*50, 1000+size.MiB(i%2)*500, proc(1, ann, 1000)))
	}
	must.Len(t, 1, replay(steady...))
	must.Len(t, longestHistory, replay(restless...))
}
