package node

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
)

func TestSleepingForAnyNeighbourIsOneKindOfEvent(t *testing.T) {
	var task Task
	sleepsFor := func(job string) bool {
		return task.isNewKind(fellAsleep(yield{Cause: ledger.Turn, For: model.Task{Job: job, Name: job, Alloc: "a"}}, time.Minute, "", false))
	}
	must.True(t, sleepsFor("chat"))
	must.False(t, sleepsFor("whisper"))
	must.True(t, task.isNewKind(fellAsleep(yield{}, time.Minute, "", false)))

	must.True(t, task.isNewKind(wakeFailed(3, "")))
	must.False(t, task.isNewKind(wakeFailed(137, "")))
	task.forgetKinds("Wake failed")
	must.True(t, task.isNewKind(wakeFailed(3, "")))
	must.False(t, sleepsFor("chat"))
}
