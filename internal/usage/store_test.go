package usage

import (
	"bytes"
	"context"
	"encoding/hex"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/statefile"
	"github.com/gpushare/gpushare/internal/testbed/bubble"
)

// fakeNode has one driver after another on a state_dir, and a fake clock.
type fakeNode struct {
	*Store
	t        *testing.T
	stateDir string
	die      context.CancelFunc
	notes    sync.Map
}

func onNode(t *testing.T, test func(t *testing.T, n *fakeNode)) {
	t.Helper()
	bubble.Test(t, func(t *testing.T) {
		n := &fakeNode{t: t, stateDir: t.TempDir(), die: func() {}}
		n.restart()
		test(t, n)
	})
}

func (n *fakeNode) restart(live ...Record) {
	n.die()
	synctest.Wait()
	var ctx context.Context
	ctx, n.die = context.WithCancel(n.t.Context())
	n.Store = New(Options{
		StateDir: n.stateDir, Retention: 2 * day, Live: func() []Record { return live },
		Note: func(what string, err error) { n.notes.Store(what, err) },
	})
	n.Open(ctx)
	synctest.Wait()
}

func (n *fakeNode) pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (n *fakeNode) outcomes() map[string]int {
	n.t.Helper()
	report, err := n.Report(Query{Since: 2 * day, By: "job"})
	must.NoError(n.t, err)
	return report.Total.Outcomes
}

func (n *fakeNode) noted() (all string) {
	for what, err := range n.notes.Range {
		if err != nil {
			all += fmt.Sprint(what, ": ", err)
		}
	}
	return all
}

func TestARunIsCountedOnceWhereverTheDriverDies(t *testing.T) {
	onNode(t, func(t *testing.T, n *fakeNode) {
		run := runOf("a", 0, 100, Running, "x")
		running := run
		n.restart(running)
		must.Eq(t, map[string]int{"running": 1}, n.outcomes())

		run.Outcome = Succeeded
		slip := SlipPath(n.stateDir, run)
		for _, step := range []func(){
			func() { must.NoError(t, statefile.Write(slip, run)); n.Add(run) },
			func() { n.restart() },
			func() { must.FileNotExists(t, slip); n.Add(run) },
			func() { n.pass(writeEvery) },
			func() { n.restart(running) },
		} {
			step()
			must.Eq(t, map[string]int{"succeeded": 1}, n.outcomes())
			must.Eq(t, []size.MiB{100}, n.RecentPeaks("default", "a", "work"))
			offline, err := Read(n.stateDir, Query{Since: day, By: "job"})
			must.NoError(t, err)
			must.Eq(t, map[string]int{"succeeded": 1}, offline.Total.Outcomes)
		}
	})
}

func TestARunLostInARebootKeepsWhatWasWritten(t *testing.T) {
	onNode(t, func(t *testing.T, n *fakeNode) {
		n.restart(runOf("a", 0, 100, Running, "x"))
		n.pass(time.Minute)
		torn := SlipPath(n.stateDir, Record{Key: Key{1}})
		must.NoError(t, os.WriteFile(torn, nil, 0o600))
		n.restart()
		report, err := n.Report(Query{Since: day, By: "job"})
		must.NoError(t, err)
		must.Eq(t, map[string]int{"lost": 1}, report.Total.Outcomes)
		must.Eq(t, 16, report.Total.Booked)
		must.FileNotExists(t, torn)
	})
}

func TestRunsAreRemovedByTheirEndAndNotTheirStart(t *testing.T) {
	onNode(t, func(t *testing.T, n *fakeNode) {
		service := runOf("service", 0, 100, Stopped, "x")
		service.Key = KeyOf("", time.Now().Add(-30*day))
		n.Add(service)
		n.Add(runOf("old", 47*time.Hour, 100, Failed, "x"))
		n.pass(3 * time.Hour)
		report, err := Read(n.stateDir, Query{Since: 365 * day, By: "job"})
		must.NoError(t, err)
		must.Eq(t, map[string]int{"stopped": 1}, report.Total.Outcomes)
		must.Nil(t, n.RecentPeaks("default", "old", "work"))

		report, err = n.Report(Query{Since: 365 * day, By: "job"})
		must.NoError(t, err)
		must.Eq(t, 2*day, report.Until.Sub(report.From))
		must.StrContains(t, report.Notes[0], "usage_retention")
	})
}

func TestRunsWaitInBoundedMemoryUntilTheyCanBeWritten(t *testing.T) {
	onNode(t, func(t *testing.T, n *fakeNode) {
		// A folder in the way of the new file stops even root.
		obstacle := string(n.folder.file()) + ".new"
		must.NoError(t, os.MkdirAll(obstacle+"/in-the-way", 0o700))
		for range maxUnwritten + 5 {
			n.Add(runOf("a", 0, 100, Succeeded, "x"))
		}
		n.pass(writeEvery)
		must.StrContains(t, n.noted(), "usage waits in memory")
		must.StrContains(t, n.noted(), "runs were dropped")
		must.Eq(t, maxUnwritten, n.outcomes()["succeeded"])

		must.NoError(t, os.RemoveAll(obstacle))
		n.pass(writeEvery)
		must.StrNotContains(t, n.noted(), "usage waits in memory")
		n.restart()
		must.Eq(t, maxUnwritten, n.outcomes()["succeeded"])
	})
}

func TestADamagedStoreIsSetAside(t *testing.T) {
	pages := 2 * os.Getpagesize() // bbolt's own
	for name, damage := range map[string]func([]byte) []byte{
		"emptied":      func([]byte) []byte { return nil },
		"not a store":  func([]byte) []byte { return []byte("text") },
		"cut short":    func(b []byte) []byte { return b[:2*pages] },
		"zeroed pages": func(b []byte) []byte { clear(b[pages:]); return b },
		"a wrong byte": func(b []byte) []byte { return bytes.ReplaceAll(b, []byte("otters"), []byte("otterz")) },
	} {
		for _, foundBy := range []string{"the next driver", "a report"} {
			t.Run(name+", found by "+foundBy, func(t *testing.T) {
				onNode(t, func(t *testing.T, n *fakeNode) {
					for range 500 {
						n.Add(runOf("a", 0, 100, Failed, "x"))
					}
					n.pass(writeEvery)
					whole, err := os.ReadFile(string(n.folder.file()))
					must.NoError(t, err)
					must.NoError(t, os.WriteFile(string(n.folder.file()), damage(whole), 0o600))
					_, err = Read(n.stateDir, Query{Since: day, By: "job"})
					must.ErrorIs(t, err, errDamaged)

					if foundBy == "a report" {
						_, err = n.Report(Query{Since: day, By: "job"})
						must.ErrorIs(t, err, errDamaged)
					} else {
						n.restart()
					}
					synctest.Wait()
					must.StrContains(t, n.noted(), "Delete "+n.folder.damaged())
					n.Add(runOf("a", 0, 100, Succeeded, "x"))
					n.pass(writeEvery)
					must.NoError(t, os.Remove(n.folder.damaged()))
					n.restart()
					must.Eq(t, map[string]int{"succeeded": 1}, n.outcomes())
					must.Eq(t, "", n.noted())
				})
			})
		}
	}
}

func TestRecentPeaksAreTheLatestMeasuredOnesInOrder(t *testing.T) {
	must.Nil(t, (*Store)(nil).RecentPeaks("default", "a", "work"))
	onNode(t, func(t *testing.T, n *fakeNode) {
		var want []size.MiB
		for i := range 40 {
			n.Add(runOf("a", time.Duration(1+i)*time.Minute, size.MiB(i), Stopped, "x"))
			want = slices.Insert(want, 0, size.MiB(i))
		}
		unmeasured, brief := runOf("a", 0, 0, Succeeded, "x"), runOf("a", 0, 99, Stopped, "x")
		unmeasured.Peak, brief.Spans[1].Held = nil, time.Second/2
		n.Add(unmeasured)
		n.Add(brief)
		n.Add(runOf("b", 0, 99, Succeeded, "x"))
		must.Eq(t, want[8:], n.RecentPeaks("default", "a", "work"))
		n.pass(writeEvery)
		n.restart()
		must.Eq(t, want[8:], n.RecentPeaks("default", "a", "work"))
		must.Nil(t, n.RecentPeaks("lab", "a", "work"))
	})
}

func TestPeaksAreKeptForTheTasksThatRanLast(t *testing.T) {
	var p peaks
	for i := range 2 * maxPeakTasks {
		p.add(&Record{Job: fmt.Sprint(i), Until: time.Unix(int64(i), 0), Outcome: Succeeded, Peak: new(size.GiB)})
	}
	must.Between(t, maxPeakTasks/2, len(p.byTask), maxPeakTasks)
	must.MapContainsKey(t, p.byTask, taskName{Job: fmt.Sprint(2*maxPeakTasks - 1)})
}

func TestMoreThanOneBatchIsReadAndRemoved(t *testing.T) {
	f := folder(t.TempDir()).file()
	records := make([]Record, batchSize+10)
	for i := range records {
		at := time.Unix(int64(i), 0)
		records[i] = Record{Key: KeyOf("", at), Until: at}
	}
	must.NoError(t, f.put(records))
	count := func() (n int) {
		must.NoError(t, f.each(time.Time{}, func(*Record) { n++ }))
		return n
	}
	must.Eq(t, len(records), count())
	must.NoError(t, f.prune(time.Unix(batchSize+3, 0)))
	must.Eq(t, 7, count())
}

// The fixture is never edited: every later release must read it.
func TestTheFirstFormatIsReadWhole(t *testing.T) {
	fixture, err := os.ReadFile("testdata/record-v1.hex")
	must.NoError(t, err)
	value, err := hex.DecodeString(strings.TrimSpace(string(fixture)))
	must.NoError(t, err)
	started := time.Unix(1_800_000_000, 0)
	want := Record{
		Key: KeyOf("id", started), Namespace: "lab", Job: "grade", Task: "work", Owner: "ö", Until: started.Add(time.Hour), Outcome: OutOfMemory,
		Share: 4096, Devices: 4, Peak: new(size.MiB(4000)), Busy: new(0), Yields: 3,
		Spans: []Span{{started.Add(time.Second), started.Add(time.Hour), time.Minute, 2 * time.Minute, []CardUse{{"x", 1.5, 0.25}, {"y", 2, 1}}}},
	}
	for _, value := range [][]byte{value, want.encode()} {
		got, err := new(decoder).decode(want.Key[:], value)
		must.NoError(t, err)
		must.Eq(t, want, *got)
	}
}

func TestAWithdrawalOutlivesTheWritingOfTheRunThatItCorrects(t *testing.T) {
	for _, pause := range []time.Duration{0, writeEvery} {
		onNode(t, func(t *testing.T, n *fakeNode) {
			run := runOf("a", 0, 100, Failed, "x")
			must.NoError(t, statefile.Write(SlipPath(n.stateDir, run), run))
			n.Add(run)
			// The driver dies before this one is in the store.
			run.Outcome = Withdrawn
			must.NoError(t, statefile.Write(SlipPath(n.stateDir, run), run))
			n.pass(pause)
			for range 2 {
				n.restart()
				must.MapEmpty(t, n.outcomes())
				must.FileNotExists(t, SlipPath(n.stateDir, run))
			}
		})
	}
}
