package usage

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/bubble"
)

func storeOf(t *testing.T, runs ...Record) *Store {
	return New(Options{StateDir: t.TempDir(), Live: func() []Record { return runs }})
}

func answerOf(t *testing.T, s *Store, q Query, asker string, all bool) *Summary {
	t.Helper()
	text, err := s.Answer(t.Context(), q, asker, all)
	must.NoError(t, err)
	answer, err := DecodeAnswer(text)
	must.NoError(t, err)
	return answer
}

func someRuns(seed uint64) (runs []Record) {
	chance := rand.New(rand.NewPCG(seed, 0))
	for range 60 {
		job := chance.IntN(8)
		r := runOf(fmt.Sprint("job", job), time.Duration(chance.Int64N(int64(day))), size.MiB(chance.IntN(1000*job+1)),
			Outcome(chance.IntN(int(ShareExceeded)+job)%int(Withdrawn+1)), []string{"x", "y"}[:chance.IntN(3)]...)
		r.Namespace, r.Owner = fmt.Sprint("space", chance.IntN(2)), fmt.Sprint("owner", chance.IntN(3))
		r.Share, r.Devices, r.Yields = size.GiB*size.MiB(6+chance.IntN(3)), chance.IntN(3), chance.IntN(3)
		if chance.IntN(4) > 0 {
			r.Busy, r.Pause = new(chance.IntN(12*job+1)), time.Duration(chance.IntN(3))*time.Hour
		}
		if chance.IntN(5) == 0 {
			r.Peak = nil
		}
		runs = append(runs, r)
	}
	return runs
}

func TestNodesAddUpToWhatOneNodeWouldReport(t *testing.T) {
	var advice, idle int
	for seed := range uint64(20) {
		runs, now := someRuns(seed), time.Now()
		own := slices.DeleteFunc(slices.Clone(runs), func(r Record) bool { return r.Namespace != "space0" })
		for _, by := range []string{"job", "task", "owner", "namespace", "card"} {
			q := Query{From: now.Add(-20 * time.Hour), Until: now.Add(-5 * time.Hour), By: by}
			for all, visible := range map[bool][]Record{true: runs, false: own} {
				sum := NewSummary(q)
				for part := range slices.Chunk(runs, 20) {
					sum.Merge("", answerOf(t, storeOf(t, part...), q, "space0", all))
				}
				got, want := sum.Report(), reportOf(t, q, visible...)
				// Equal figures may differ in their last bit, and so in their order.
				must.Eq(t, want, got, must.Sprint(seed, by, all), must.Cmp(cmpopts.EquateApprox(1e-9, 1e-9),
					cmpopts.SortSlices(func(a, b Row) bool { return a.after(0, b.Group, 0) < 0 }),
					cmpopts.SortSlices(func(a, b Advice) bool { return a.after(0, b.Group, 0) < 0 }),
					cmpopts.SortSlices(func(a, b Idler) bool { return a.after(0, b.Group, 0) < 0 })))
				advice, idle = advice+len(got.Advice), idle+len(got.Idle)
			}
		}
	}
	must.Positive(t, min(advice, idle))
}

func TestWindowsThatMeetCountEachHourOnce(t *testing.T) {
	runs, now := someRuns(1), time.Now()
	whole := reportOf(t, Query{Since: 2 * day, By: "job"}, runs...).Total
	var booked, waited float64
	for end := now; now.Sub(end) < 2*day; end = end.Add(-100 * time.Minute) {
		total := reportOf(t, Query{Since: 100 * time.Minute, Until: end, By: "job"}, runs...).Total
		must.Less(t, whole.Runs, total.Runs)
		booked, waited = booked+total.Booked, waited+total.Waited
	}
	must.InDelta(t, whole.Booked, booked, 1e-6)
	must.InDelta(t, whole.Waited, waited, 1e-3)

	forgotten := reportOf(t, Query{Since: day, Until: now.Add(-100 * day), By: "job"}, runs...)
	must.Zero(t, forgotten.Total.Runs)
	must.Eq(t, []string{"The window is cut to the agent's usage_retention."}, forgotten.Notes)
}

func TestAnAnswerIsBounded(t *testing.T) {
	runs := make([]Record, maxEntries+2)
	for i := range runs {
		runs[i] = Record{Key: KeyOf("", time.Unix(1, int64(i))), Namespace: "crowd", Job: fmt.Sprint(i), Until: time.Now(), Share: size.GiB}
	}
	s := storeOf(t, runs...)
	_, err := s.Answer(t.Context(), Query{Since: day, By: "job"}, "crowd", false)
	must.ErrorIs(t, err, errTooManyRows)

	byOwner := answerOf(t, storeOf(t, runs...), Query{Since: day, By: "owner"}, "crowd", false)
	must.MapEmpty(t, byOwner.Tasks)
	must.Eq(t, len(runs), byOwner.Report().Rows[0].Runs)
	must.StrContains(t, byOwner.Report().Notes[0], "no advice")
}

func TestOneNamespaceCannotKeepTheStoreBusy(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		s := New(Options{StateDir: t.TempDir(), Live: func() []Record { time.Sleep(time.Second); return nil }})
		ask := func(ctx context.Context, namespace string) error {
			_, err := s.Answer(ctx, Query{Since: day, By: "job"}, namespace, false)
			return err
		}
		var asking sync.WaitGroup
		flood, stop := context.WithCancel(t.Context())
		for range 1 + maxAsking {
			asking.Go(func() { _ = ask(flood, "flood") })
			synctest.Wait()
		}
		must.ErrorIs(t, ask(flood, "flood"), errCrowded)

		began := time.Now()
		must.NoError(t, ask(t.Context(), "other"))
		must.Eq(t, 5*time.Second, time.Since(began), must.Sprint("two of the flood's readings, each with its rest, and then its own"))
		stop()
		asking.Wait()
		must.Eq(t, 5*time.Second, time.Since(began))
	})
}

// Nodes are upgraded one by one, so a command meets the answers of earlier releases.
func TestAnEarlierAnswerStillDecodes(t *testing.T) {
	text, err := os.ReadFile("testdata/answer-v1.gob")
	must.NoError(t, err)
	got, err := DecodeAnswer(text)
	must.NoError(t, err)
	must.Eq(t, fixedAnswer(), got, must.Cmp(cmpopts.IgnoreUnexported(Summary{})))
}

func fixedAnswer() *Summary {
	n := need{true, 1, 2, 3}
	s := sum{1, 2, 3, n, 4, [...]int{1, 2, 3, 4, 5, 6, 7, 8, 9}, 5, 6}
	return &Summary{
		From: time.Unix(1, 0), Until: time.Unix(2, 0), By: "job", Total: s, Groups: map[Group]*sum{{"a", "b", "c", "d", "e", "f"}: &s},
		Tasks:       map[taskName]*habit{{"a", "b", "c"}: {n, diligence{1, 2, 3, 4, 5, 6}, true, 1, 2, 3, 4, 5}},
		CardIndexes: map[string]int{"e": 1}, Namespace: "a", Shortened: true, Incomplete: true, NoAdvice: true,
	}
}
