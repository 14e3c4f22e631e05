package node

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/usage"
)

// auditUsage runs once every task has ended. Each has a job of its own, but for heirs and those of learnedJob.
func (s *simulation) auditUsage(t *testing.T, tasks int) {
	t.Helper()
	if t.Failed() {
		return // it was cut short
	}
	report, err := s.driver.Usage(usage.Query{Since: usage.DefaultRetention, By: "job"})
	must.NoError(t, err)
	t.Logf("usage: %d runs of %d, %v", report.Total.Runs, tasks, report.Total.Outcomes)
	for _, row := range report.Rows {
		must.True(t, row.Job == learnedJob || row.Runs == 1 || row.Runs == 2 && s.tasks[keyOf(row.Job)].heir != nil, must.Sprint("task ", row.Job, ": ", row.Outcomes))
	}
	must.Zero(t, report.Total.Outcomes["running"])
	// A run is missed only if it ends on a full disk, and the driver dies before the store is written.
	must.Between(t, tasks*99/100, report.Total.Runs-report.Total.Outcomes["lost"], tasks)
	must.Between(t, report.Total.Booked/10, *report.Total.Used, report.Total.Booked)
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
