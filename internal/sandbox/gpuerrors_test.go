package sandbox

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/oomtext"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/bubble"
)

func TestEndlessErrorsLeaveABoundedListWithNoGap(t *testing.T) {
	var seen []oomtext.Sighting
	now := time.Unix(1e9, 0)
	for range 100000 {
		now = now.Add(10 * time.Millisecond)
		seen = withSighting(seen, now)
	}
	must.Between(t, 299, len(seen), 600)
	must.Eq(t, now, seen[len(seen)-1].At)
	for i := range len(seen) - 1 {
		must.LessEq(t, time.Second, seen[i+1].At.Sub(seen[i].At))
	}
}

func TestTheLatestErrorIsPublishedOnceASecondAndTheLastIsNotLost(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		latest, published := newLatestError(), make(chan size.MiB, 10)
		go latest.report(t.Context(), func(s oomtext.Sighting) { published <- s.Asked })
		for asked := range size.MiB(6) {
			latest.set(oomtext.Sighting{Asked: asked})
			time.Sleep(300 * time.Millisecond)
		}
		time.Sleep(time.Minute)
		must.Eq(t, 3, len(published))
		must.Eq(t, []size.MiB{0, 3, 5}, []size.MiB{<-published, <-published, <-published})
	})
}

func TestAnEarlierSupervisorsOneErrorCountsForFiveMinutes(t *testing.T) {
	end := time.Unix(1e9, 0)
	must.Len(t, 1, Exit{At: end, GPUErrorAt: end.Add(-299 * time.Second)}.RecentGPUErrors())
	must.Len(t, 0, Exit{At: end, GPUErrorAt: end.Add(-300 * time.Second)}.RecentGPUErrors())
	must.Len(t, 0, Exit{At: end}.RecentGPUErrors())
}
