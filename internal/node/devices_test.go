package node

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/inventory"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
)

func TestDevicesOfAnEarlierUnitOrThatNomadHasHandedOnAreNotCounted(t *testing.T) {
	card := model.Card{Hardware: model.Hardware{UUID: "A"}, Pool: model.Pool{Name: model.DefaultPool, Unit: model.UnitShare, RunsPerCard: 4, MaxPerOwner: 8000}}
	n := &Node{ledger: ledger.New(0), tasks: map[string]*Task{}}
	n.layout.Store(&inventory.Layout{Node: fingerprint.Node{Cards: []model.Card{card}}})
	add := func(alloc, unit string, instances ...string) {
		task := &Task{}
		task.Task.AllocID, task.Phase, task.Started = alloc, running, time.Unix(int64(len(n.tasks)), 0)
		task.Job.Devices = []fingerprint.Reservation{{Card: "A", Type: unit, Count: len(instances), Instances: instances}}
		task.publish()
		n.tasks[alloc] = task
	}
	add("earlier unit", model.UnitGiB, "A/20", "A/21")
	add("purged", model.UnitShare, "A/0", "A/1")
	add("new", model.UnitShare, "A/1", "A/2")
	must.Eq(t, []string{"A/1", "A/2"}, n.offer(fingerprint.Node{}).Held)
	must.Eq(t, 2, countDevices(card, false, n.heldDevices()).DevicesInUse)
}
