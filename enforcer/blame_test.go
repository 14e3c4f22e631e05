package enforcer

import (
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/oomtext"
	"github.com/gpushare/gpushare/internal/size"
)

// replay takes ann's view of a 24,256 MiB card through some samples.
func replay(samples ...snapshot) history {
	s, on := sampler{Watchdog: &Watchdog{config: testConfig}, capacity: 4*share + 256}, tenancy{Watch: &Watch{Tenant: ann}}
	for _, sample := range samples {
		s.record(&on, s.attribution.attribute(sample))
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
		asked   size.MiB
		settled bool
		want    cause
		culprit Culprit
	}{
		"a burst seen only just after the error": {
			samples: []snapshot{snap(0, 2000, victim, calm), snap(errorAt+40, 21000, hog)}, want: neighbour, culprit: byBob,
		},
		"a burst freed 19 s before a late error": {
			samples: []snapshot{snap(errorAt-19000, 21000, victim, hog), snap(errorAt-18900, 2000, victim, calm)}, want: neighbour, culprit: byBob,
		},
		"a burst that ended 21 s before": {
			samples: []snapshot{snap(errorAt-21000, 21000, victim, hog), snap(errorAt-20900, 2000, victim, calm)}, want: nobody,
		},
		"a burst that began well after": {samples: []snapshot{snap(0, 2000, victim, calm), snap(errorAt+1500, 20000, hog)}, want: nobody},
		"an offender that died, and whose memory lingers": {
			samples: []snapshot{snap(errorAt-400, 21000, victim, hog), snap(errorAt-300, 21000, victim)}, want: neighbour, culprit: byBob,
		},
		"a foreign process is named, not the memory it leaves": {
			samples: []snapshot{snap(errorAt-400, 21000, victim, proc(9, nil, 20000)), snap(errorAt-300, 21000, victim)},
			want:    neighbour, culprit: Culprit{PID: 9, Name: "python", Used: 20000},
		},
		"neighbours that only fill their shares": {samples: []snapshot{snap(errorAt, 19008, append(full, victim)...)}, want: nobody},
		"a task that was itself over its share": {
			samples: []snapshot{snap(errorAt-100, 20000, victim, proc(2, bob, 19000)), snap(errorAt-50, 8000, proc(1, ann, 7000), calm)}, want: itself,
		},
		"its own lingering memory": {
			samples: []snapshot{snap(errorAt-50, 24000, append(full, proc(1, ann, share))...), snap(errorAt+50, 24000, full...)}, want: nobody,
		},
		"unowned memory that came as it died may be its own": {
			samples: []snapshot{snap(errorAt-50, 18000, full...), snap(errorAt+10, 24000, full...)}, want: notYetKnown,
		},
		"and was, if it goes": {
			samples: []snapshot{snap(errorAt-50, 18000, full...), snap(errorAt+10, 24000, full...), snap(errorAt+510, 18000, full...)}, want: nobody,
		},
		"and was not, if it stays": {
			samples: []snapshot{snap(errorAt-50, 18000, full...), snap(errorAt+10, 24000, full...), snap(errorAt+2100, 24000, full...)},
			settled: true, want: neighbour, culprit: Culprit{Used: 6000},
		},
		"managed memory seen while it lived": {
			samples: []snapshot{snap(0, 1000, victim), snap(errorAt-20, 21000, victim)}, want: neighbour, culprit: Culprit{Used: 20000},
		},
		"a request that would have passed its share, during a burst": {
			samples: []snapshot{snap(errorAt-50, 21000, victim, hog), snap(errorAt+50, 20000, hog)}, asked: share - 999, want: itself,
		},
		"a request that would just have fitted": {
			samples: []snapshot{snap(errorAt-50, 21000, victim, hog)}, asked: share - 1000, want: neighbour, culprit: byBob,
		},
		"a request that fitted once its cache was emptied": {
			samples: []snapshot{snap(errorAt-50, 24000, proc(1, ann, 4000), hog), snap(errorAt+10, 21000, victim, hog)},
			asked:   4000, want: neighbour, culprit: byBob,
		},
		"a desktop that grew by 10 MiB": {samples: []snapshot{snap(errorAt, 19266, append(full, victim, proc(9, nil, 266))...)}, want: nobody},
		"its own memory, of which NVML gives no figure": {
			samples: []snapshot{snap(errorAt-50, 24000, append(full, unmeasured(victim))...)}, want: nobody,
		},
		"a burst of which NVML gives no figure": {
			samples: []snapshot{snap(errorAt-2000, 21000, unmeasured(victim), unmeasured(hog))}, want: neighbour, culprit: Culprit{Used: 9000},
		},
		"no sample at all": {want: nobody},
	} {
		t.Run(name, func(t *testing.T) {
			found := replay(c.samples...).blame(share, oomtext.Sighting{At: at(errorAt), Asked: c.asked}, c.settled)
			must.Eq(t, c.want, found.cause)
			must.Eq(t, c.culprit, found.culprit)
		})
	}
}

// busyCard has a burst by bob in its first second, and then a desktop that moves at every sample.
func busyCard(own size.MiB, seconds int) history {
	var samples []snapshot
	for i := range seconds * 20 {
		next := snap(i*50, own+size.MiB(i%2)*500, proc(1, ann, own))
		if i < 20 {
			next = snap(i*50, 21000, proc(1, ann, 1000), proc(2, bob, 20000))
		}
		samples = append(samples, next)
	}
	return replay(samples...)
}

func TestBlameHoldsForFiveMinutesOnABusyCard(t *testing.T) {
	first := oomtext.Sighting{At: at(500), Asked: 4000}
	for name, c := range map[string]struct {
		last   oomtext.Sighting
		victim bool
	}{
		"a summary with no size":            {oomtext.Sighting{At: at(25500)}, true},
		"the same error again, much later":  {oomtext.Sighting{At: at(299000), Asked: 4000}, true},
		"a later request that is too large": {oomtext.Sighting{At: at(299000), Asked: 20000}, false},
	} {
		t.Run(name, func(t *testing.T) {
			f, _ := busyCard(3000, 300).judge(share, []oomtext.Sighting{first, c.last}, true)
			must.Eq(t, c.victim, f.Victim)
			must.False(t, f.Unwatched)
		})
	}
}

func TestNotesLetTheNextWatchdogBlameAsThisOneWould(t *testing.T) {
	next := *ann
	next.WatchedSince, next.Notes = at(0), busyCard(3000, 30).notes("A")
	must.Len(t, 1, next.Notes)
	for ms, victim := range map[int]bool{500: true, 25000: false} {
		f, _ := next.historyOn("A", at(30000)).judge(share, []oomtext.Sighting{{At: at(ms), Asked: 4000}}, true)
		must.Eq(t, victim, f.Victim)
		must.Eq(t, victim, f.Culprit.Task == bob.Task)
		must.False(t, f.Unwatched)
	}
}

func TestATracebacksSizeHoldsForItsOtherLines(t *testing.T) {
	f, _ := busyCard(1000, 2).judge(share, []oomtext.Sighting{{At: at(500), Asked: 20000}, {At: at(510)}}, true)
	must.False(t, f.Victim)
	f, _ = busyCard(1000, 10).judge(share, []oomtext.Sighting{{At: at(-6000), Asked: 20000}, {At: at(500)}}, true)
	must.True(t, f.Victim, must.Sprint("a request that it got over says nothing of a later error"))
}

func TestADesktopThatWasThereNeitherHidesNorTakesTheBlameForANeighboursExcess(t *testing.T) {
	s, on := sampler{Watchdog: &Watchdog{config: testConfig}, capacity: 2*share + 900}, tenancy{Watch: &Watch{Tenant: ann}}
	on.foreignBefore = []Foreign{{PID: 9, Used: 900}}
	s.record(&on, s.attribution.attribute(snap(0, 8030, proc(1, ann, 1000), proc(2, bob, share+120), proc(9, nil, 910))))
	f, _ := on.history.judge(share, []oomtext.Sighting{{At: at(10)}}, true)
	must.Eq(t, bob.Task, f.Culprit.Task)
}

func TestEveryOffenderIsFoundButNoneWithinTheTolerance(t *testing.T) {
	cat, dan := tenant("cat"), tenant("dan")
	h := replay(snap(0, 24200, proc(1, ann, 1000), proc(2, bob, 9000), proc(3, cat, 8000), proc(4, dan, 6200)))
	f, _ := h.judge(share, []oomtext.Sighting{{At: at(10)}}, true)
	must.Eq(t, []model.Task{bob.Task, cat.Task}, f.Offenders)
	must.Eq(t, bob.Task, f.Culprit.Task)
}

func TestAnErrorWhileNothingWasReadIsNotPutOnTheTask(t *testing.T) {
	h := replay(snap(0, 1000, proc(1, ann, 1000)), snap(60000, 1000, proc(1, ann, 1000)))
	f, _ := h.judge(share, []oomtext.Sighting{{At: at(30000)}, {At: at(60010)}}, true)
	must.True(t, f.Unwatched)
}

func TestHistoryIsBoundedAndASteadyCardNeedsOneEntry(t *testing.T) {
	var steady []snapshot
	for i := range 1000 {
		steady = append(steady, snap(i*1000, 1000, proc(1, ann, 1000)))
	}
	must.Len(t, 1, replay(steady...))
	must.Len(t, int(keepHistory/listGap)+1, busyCard(1000, 600))
}

func TestLimitersAccountOfAnError(t *testing.T) {
	victim := proc(1, ann, 1000)
	short, calm := replay(snap(60000, 21000, victim, proc(2, bob, 20000))), replay(snap(60000, 1000, victim))
	refusal, failedWait := oomtext.Sighting{At: at(60000), Asked: 100, Source: oomtext.Refusal}, oomtext.Sighting{At: at(60000), Asked: 100, Source: oomtext.FailedWait}
	for name, c := range map[string]struct {
		history history
		errors  []oomtext.Sighting
		victim  bool
	}{
		"a failed wait in a shortage":              {short, []oomtext.Sighting{failedWait}, true},
		"a failed wait that no reading bears out":  {calm, []oomtext.Sighting{failedWait}, false},
		"a refusal in a shortage":                  {short, []oomtext.Sighting{refusal}, false},
		"a refusal, and its text printed late":     {short, []oomtext.Sighting{refusal, {At: at(70000)}}, false},
		"a refusal, and another process's failure": {short, []oomtext.Sighting{refusal, failedWait}, true},
	} {
		t.Run(name, func(t *testing.T) {
			f, _ := c.history.judge(share, c.errors, true)
			must.Eq(t, c.victim, f.Victim)
		})
	}
}
