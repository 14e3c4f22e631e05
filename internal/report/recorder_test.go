package report

import (
	"context"
	"encoding/json"
	"image/png"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/shoenig/test/must"
	"github.com/shoenig/test/wait"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

var (
	start    = time.Date(2026, 3, 2, 9, 30, 0, 0, time.UTC)
	oneCard  = []string{"card 0 (NVIDIA GeForce RTX 4090)"}
	oneShare = []Card{{oneCard[0], 6000, 24564}}
)

func after(seconds float64) time.Time {
	return start.Add(time.Duration(seconds * float64(time.Second)))
}

func subject(t testing.TB) Subject {
	s := Subject{AllocDir: t.TempDir(), Task: "train", Job: "resnet", Alloc: "5f3a9c1e"}
	t.Cleanup(func() { Flush(context.Background()) })
	return s
}

func pathOf(s Subject, ext string) string { return filepath.Join(s.AllocDir, folderName, s.Task+ext) }

func saved(t *testing.T, s Subject) (h history) {
	t.Helper()
	data, err := os.ReadFile(pathOf(s, ".json"))
	must.NoError(t, err)
	must.NoError(t, json.Unmarshal(data, &h))
	return h
}

func names(t *testing.T, dir string) (list []string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	must.NoError(t, err)
	for _, entry := range entries {
		list = append(list, entry.Name())
	}
	return list
}

func recordBriefly(t *testing.T, s Subject) {
	r := Open(s)
	r.Attempt(1, start, oneShare)
	r.Sample(0, after(1), 4000, 100)
	r.Close()
	Flush(t.Context())
}

func eventually(t *testing.T, condition func() bool) {
	t.Helper()
	must.Wait(t, wait.InitialSuccess(wait.BoolFunc(condition), wait.Timeout(time.Minute), wait.Gap(20*time.Millisecond)))
}

func TestCloseWritesTheJSONAndFlushWaitsForTheChart(t *testing.T) {
	s := subject(t)
	r := Open(s)
	r.Attempt(1, start, oneShare)
	r.Sample(0, after(1), 10400, 9000)
	r.Verdict(after(2), control.ShareExceeded, "GPU share exceeded", "")
	r.Ended(after(2), 137)
	r.Close()

	h, peak := saved(t, s), new(size.MiB(10400))
	must.Eq(t, peak, h.Peak)
	must.Eq(t, []attempt{{Number: 1, Started: start, Ended: after(2), ExitCode: new(137), Cards: oneCard, Share: 6000, CardTotal: 24564, Peak: peak}}, h.Attempts)
	must.Eq(t, []verdict{{after(2), control.ShareExceeded, "GPU share exceeded", ""}}, h.Verdicts)
	must.Eq(t, []point{{after(1).UnixMilli(), after(1).UnixMilli(), 10400, 19400, 6000}}, h.Points)

	Flush(t.Context())
	file, err := os.Open(pathOf(s, ".png"))
	must.NoError(t, err)
	defer func() { _ = file.Close() }()
	_, err = png.Decode(file)
	must.NoError(t, err)
	must.Eq(t, []string{"train.json", "train.png"}, names(t, filepath.Dir(file.Name())))
}

func TestFilesAreRewrittenWhileTheTaskRuns(t *testing.T) {
	s := subject(t)
	r := Open(s)
	defer r.Close()
	r.Attempt(1, start, oneShare)
	var first []byte
	eventually(t, func() bool {
		first, _ = os.ReadFile(pathOf(s, ".png"))
		return len(first) > 0
	})
	r.Sample(0, after(1), 4000, 0)
	eventually(t, func() bool {
		next, err := os.ReadFile(pathOf(s, ".png"))
		return err == nil && string(next) != string(first)
	})
	must.Eq(t, 4000, *saved(t, s).Peak)
}

func TestAnUnmeasuredPeakIsNull(t *testing.T) {
	s := subject(t)
	r := Open(s)
	r.Attempt(1, start, oneShare)
	r.Close()
	data, err := os.ReadFile(pathOf(s, ".json"))
	must.NoError(t, err)
	must.Eq(t, 2, strings.Count(string(data), `"peak_mib": null`))
}

func TestHistorySurvivesRestartsOfTheDriverAndOfTheTask(t *testing.T) {
	s := subject(t)
	recordBriefly(t, s)

	recovered := Open(s)
	recovered.Attempt(1, start, oneShare)
	recovered.Ended(after(2), 1)
	recovered.Ended(after(3), 9)
	recovered.Close()

	s.Started = after(19)
	restarted := Open(s)
	restarted.Attempt(1, after(20), oneShare)
	restarted.Sample(0, after(21), 300, 0)
	restarted.Close()

	h := saved(t, s)
	must.Eq(t, []string{"attempt 1", "restart 1, attempt 1"}, []string{h.Attempts[0].name(), h.Attempts[1].name()})
	must.Len(t, 2, h.Attempts)
	must.Eq(t, 1, *h.Attempts[0].ExitCode)
	must.Eq(t, 300, *h.Attempts[1].Peak)
	must.Eq(t, 4000, *h.Peak)
	must.Len(t, 2, h.Points)
}

func TestARestartCountsAlsoIfTheTaskWasOnlyWaiting(t *testing.T) {
	s := subject(t)
	for i, second := range []float64{0, 0, 5, 5, 9} {
		s.Started = after(second)
		r := Open(s)
		must.Eq(t, i/2, r.Restarts())
		r.Close()
	}
}

func TestLogBytesAddUpOverRestartsOfTheTaskAndNotOfTheDriver(t *testing.T) {
	s := subject(t)
	for i, second := range []float64{0, 0, 5, 5, 9} {
		s.Started = after(second)
		Open(s).Finish(control.Now{State: control.Ended, End: &control.End{LogBytes: [2]int64{100, 7}}})
		starts := int64(i/2 + 1)
		must.Eq(t, [2]int64{100 * starts, 7 * starts}, saved(t, s).Now.End.LogBytes)
	}
}

func TestTheChartMovesOnWithoutReadings(t *testing.T) {
	s := subject(t)
	r := Open(s)
	defer r.Close()
	r.Show(control.Now{State: control.Running, Time: start})
	r.Show(control.Now{State: control.Running, Time: after(4)})
	eventually(t, func() bool { return saved(t, s).Until.Equal(after(4)) })
}

func TestAClosedRecorderCannotOverwriteItsSuccessor(t *testing.T) {
	s := subject(t)
	old := Open(s)
	old.Close()
	recordBriefly(t, s)
	old.Sample(0, after(5), 1, 0)
	old.Close()
	must.Eq(t, 4000, *saved(t, s).Peak)
}

func TestADamagedReportStartsAfresh(t *testing.T) {
	for _, damage := range []string{"", `{"version": 1, "poi`, `{"version": 1, "step_ms": 0}`, `{"version": 99, "step_ms": 50, "attempt_count": 7}`} {
		s := subject(t)
		must.NoError(t, os.Mkdir(filepath.Join(s.AllocDir, folderName), 0o755))
		must.NoError(t, os.WriteFile(pathOf(s, ".json"), []byte(damage), 0o644))
		recordBriefly(t, s)
		must.Eq(t, 1, saved(t, s).AttemptCount)
	}
}

func TestRecordingGoesOnWhileAWriteIsStuck(t *testing.T) {
	s := subject(t)
	r := Open(s)
	r.saving.Lock()
	var callers sync.WaitGroup
	for i := range 8 {
		callers.Go(func() {
			r.Sample(0, after(float64(i)), size.MiB(i), 0)
			r.Verdict(after(float64(i)), control.Reported, "over", "")
		})
	}
	callers.Wait()
	r.saving.Unlock()
	r.Close()
	must.Eq(t, 8, saved(t, s).VerdictCount)
}

func TestThereIsNoReportWhenSomethingElseOwnsTheName(t *testing.T) {
	for name, occupy := range map[string]func(t *testing.T, path, elsewhere string) error{
		"a file":         func(_ *testing.T, path, _ string) error { return os.WriteFile(path, nil, 0o644) },
		"a pipe":         func(_ *testing.T, path, _ string) error { return unix.Mkfifo(path, 0o644) },
		"a link outside": func(_ *testing.T, path, elsewhere string) error { return os.Symlink(elsewhere, path) },
		"a link inside":  func(_ *testing.T, path, _ string) error { return os.Symlink("alloc", path) },
		"a folder open to all": func(t *testing.T, path, _ string) error {
			must.NoError(t, os.Mkdir(path, 0o755))
			return os.Chmod(path, 0o777)
		},
		"another user's folder": func(t *testing.T, path, _ string) error {
			testenv.Root(t)
			must.NoError(t, os.Mkdir(path, 0o755))
			return os.Chown(path, 65534, 65534)
		},
	} {
		t.Run(name, func(t *testing.T) {
			s, elsewhere := subject(t), t.TempDir()
			must.NoError(t, os.Mkdir(filepath.Join(s.AllocDir, "alloc"), 0o755))
			must.NoError(t, occupy(t, filepath.Join(s.AllocDir, folderName), elsewhere))
			recordBriefly(t, s)
			_, err := os.Stat(pathOf(s, ".json"))
			must.Error(t, err)
		})
	}
}

func TestLinksInTheFolderAreNeitherReadNorWrittenThrough(t *testing.T) {
	other := subject(t)
	recordBriefly(t, other)
	s := other
	s.Task = "eval"
	for _, name := range []string{"eval.json", ".eval.json"} {
		must.NoError(t, os.Symlink("train.json", filepath.Join(s.AllocDir, folderName, name)))
	}
	Open(s).Close()
	must.Nil(t, saved(t, s).Peak)
	must.Eq(t, "train", saved(t, other).Task)
}

func TestAVanishedAllocationIsNotRecreated(t *testing.T) {
	s := subject(t)
	r := Open(s)
	must.NoError(t, os.Remove(s.AllocDir))
	r.Close()
	Flush(t.Context())
	must.DirNotExists(t, s.AllocDir)
}

func TestEveryTaskNameGetsFilesOfItsOwnInTheFolder(t *testing.T) {
	s := subject(t)
	tasks := []string{"a_b", "a/b", "a b", "../up", "", ".", "..", "-rf", ".a_b", "nul\x00", "\xff", "\x1b[2J", "обучение", strings.Repeat("é", 300), strings.Repeat("é", 301)}
	for _, s.Task = range tasks {
		recordBriefly(t, s)
	}
	must.Eq(t, []string{folderName}, names(t, s.AllocDir))
	written := names(t, filepath.Join(s.AllocDir, folderName))
	must.Len(t, 2*len(tasks), written)
	must.SliceContainsSubset(t, written, []string{"a_b.json", "обучение.png"})
}

func TestFinalChartsOvertakeRoutineOnesAndRepeatsAreMerged(t *testing.T) {
	q := queue{wake: make(chan struct{}, 1)} // with a wake channel, no goroutine starts
	a, b := files{name: "a"}, files{name: "b"}
	latest := &history{}
	q.add(job{a, nil, false})
	q.add(job{b, nil, false})
	q.add(job{b, nil, true})
	q.add(job{b, latest, false})
	q.add(job{a, latest, false})
	var drawn []string
	for f, ok := q.take(); ok; f, ok = q.take() {
		must.True(t, f.history == latest)
		drawn = append(drawn, f.name)
	}
	must.Eq(t, []string{"b", "a"}, drawn)
}

// BenchmarkSave is one rewrite of a month's files, as for each new present.
func BenchmarkSave(b *testing.B) {
	f, h := filesOf(subject(b)), month()
	past := h.encodePast()
	for b.Loop() {
		must.NoError(b, f.store(&control.Now{}, past, "State: running"))
	}
}

func BenchmarkSample(b *testing.B) {
	r, at := Open(subject(b)), start
	defer r.Close()
	for b.Loop() {
		at = at.Add(firstStep)
		r.Sample(0, at, 4000, 9000)
	}
}
