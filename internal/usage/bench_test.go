package usage

import (
	"fmt"
	"os"
	"runtime/debug"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/size"
)

const million = 1_000_000

// fillStore spreads a million runs over 80 days, so many jobs, 100 owners and 8 cards.
func fillStore(b *testing.B, jobs int) Options {
	o := Options{StateDir: b.TempDir(), Live: func() []Record { return nil }, Note: func(string, error) {}}
	must.NoError(b, os.Mkdir(string(folderIn(o.StateDir)), 0o700))
	var batch []Record
	for i := range million {
		r := runOf(fmt.Sprint("training-job-", i%jobs), 80*day/million*time.Duration(million-i), size.MiB(i%7000), Succeeded+Outcome(i%3),
			fmt.Sprintf("GPU-%036d", i%8))
		r.Owner = fmt.Sprint("team-", i%100)
		if batch = append(batch, r); len(batch) == maxUnwritten {
			must.NoError(b, folderIn(o.StateDir).file().put(batch))
			batch = nil
		}
	}
	return o
}

// withPeakRAM reports the most that the whole process had resident, mapped pages of the store included.
func withPeakRAM(b *testing.B, work func()) {
	debug.FreeOSMemory()
	must.NoError(b, os.WriteFile("/proc/self/clear_refs", []byte("5"), 0)) // forgets the peak so far
	for b.Loop() {
		work()
	}
	self, err := procfs.Self()
	must.NoError(b, err)
	status, err := self.NewStatus()
	must.NoError(b, err)
	b.ReportMetric(float64(size.FromBytes(status.VmHWM)), "peak-MiB")
}

func BenchmarkMillionRuns(b *testing.B) {
	for _, jobs := range []int{1000, 50_000} {
		b.Run(fmt.Sprint(jobs, " jobs"), func(b *testing.B) {
			s := New(fillStore(b, jobs))
			b.Run("load", func(b *testing.B) {
				withPeakRAM(b, func() { must.NoError(b, s.load()) })
				info, err := os.Stat(string(s.folder.file()))
				must.NoError(b, err)
				b.ReportMetric(float64(size.FromBytes(uint64(info.Size()))), "file-MiB")
			})
			b.Run("answer", func(b *testing.B) {
				q := Query{Since: 90 * day, By: "job"}
				withPeakRAM(b, func() {
					text, err := New(s.options).Answer(b.Context(), q, "default", true)
					must.NoError(b, err)
					answer, err := DecodeAnswer(text)
					must.NoError(b, err)
					NewSummary(q).Merge("node", answer)
					b.ReportMetric(float64(len(text))/(1<<20), "answer-MiB")
				})
			})
			for _, q := range []Query{{Since: 7 * day, By: "job"}, {Since: 90 * day, By: "job"}, {Since: 90 * day, By: "owner"}, {Since: 90 * day, By: "card"}} {
				b.Run(fmt.Sprintf("%dd by %s", q.Since/day, q.By), func(b *testing.B) {
					withPeakRAM(b, func() {
						report, err := s.Report(q)
						must.NoError(b, err)
						must.True(b, q.Since < 80*day || report.Total.Runs == million)
					})
				})
			}
		})
	}
}

func BenchmarkAddAndRecentPeaks(b *testing.B) {
	s, run := New(Options{}), runOf("a", 0, 100, Succeeded, "x")
	b.Run("Add", func(b *testing.B) {
		for i := 0; b.Loop(); i++ {
			run.Key[15] = byte(i)
			s.Add(run)
		}
	})
	b.Run("RecentPeaks", func(b *testing.B) {
		for b.Loop() {
			s.RecentPeaks("default", "a", "work")
		}
	})
}
