package node

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/usage"
)

// auditUsage runs once every task has ended.
func (s *simulation) auditUsage(t *testing.T) {
	t.Helper()
	if t.Failed() {
		return // it may have been cut short
	}
	report, err := s.driver.Usage(usage.Query{Since: usage.DefaultRetention, By: "job"})
	must.NoError(t, err)
	runs, guests := map[string]int{}, map[string]bool{}
	for _, f := range s.arrived {
		runs[f.jobID]++
		guests[f.jobID] = f.isGuest
	}
	for _, row := range report.Rows {
		runs[row.Job] -= row.Runs
	}
	for job, missed := range runs {
		// A run is missed if it ends on a full disk, and the driver dies before the store is written.
		// A guest may never be seen, or be found anew after a full disk.
		must.True(t, missed == 0 || guests[job] || missed > 0 && s.audit.tally[string(fullDisk)] > 0, must.Sprint("runs missed of job ", job, ": ", missed))
	}
	must.Zero(t, report.Total.Outcomes["running"])
	must.Between(t, report.Total.Booked*float64(contextSize)/float64(2*fakeUsable), *report.Total.Used, 5*report.Total.Booked)
}

func TestARunSumsUpItsAttemptsAndItsWaits(t *testing.T) {
	began := time.Now().Add(-10 * time.Hour)
	task := &tenant{}
	task.record = record{
		Task:  nomadplugin.Task{Namespace: "lab", JobID: "grade/periodic-1798367478", ParentID: "grade"},
		Job:   Job{Request: ledger.Request{Count: 1}},
		Phase: pulling, Since: began, Started: began, Yields: 1,
	}
	at := began
	spend := func(hours time.Duration, next phase) {
		at = at.Add(hours * time.Hour)
		task.Meter = task.publish().metered(at)
		task.Phase, task.Grant = next, ledger.Grant{Cards: []string{"a"}, Share: 2048}
	}
	spend(1, waiting)
	spend(1, running)
	spend(2, waiting)
	spend(3, running)

	// The attempt ended an hour later, while there was no driver.
	before := task.publish()
	task.meter(at.Add(time.Hour))
	must.True(t, task.Meter.At.Equal(at.Add(time.Hour)))

	run := before.asRun(at.Add(time.Hour))
	var waited time.Duration
	var booked float64
	for _, span := range run.Spans {
		waited += span.Waited
		for _, card := range span.Cards {
			booked += card.Booked
		}
	}
	must.Eq(t, 4*time.Hour, waited)
	must.Eq(t, 6, booked)
	must.Eq(t, []any{"grade", "lab", 1}, []any{run.Job, run.Owner, run.Yields})

	task.Job.Owner = "otters"
	must.Eq(t, "otters", task.publish().asRun(at).Owner)
}
