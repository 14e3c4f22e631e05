package enforcer

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

const share = 6000

var (
	epoch      = time.Unix(1e9, 0)
	ann, bob   = tenant("ann"), tenant("bob")
	testConfig = Config{Tolerance: 256, Grace: 3 * time.Second, UnreadableAfter: 12 * time.Second}
)

func tenant(name string) *Tenant {
	return &Tenant{Task: model.Task{Alloc: name}, Grant: ledger.Grant{Share: share, Limit: share}}
}

func at(ms int) time.Time { return epoch.Add(time.Duration(ms) * time.Millisecond) }

func proc(pid int, owner *Tenant, used size.MiB) process {
	return process{Process: gpu.Process{PID: pid, Used: used, Known: true}, tenant: owner, name: "python", started: "100"}
}

func snap(ms int, used size.MiB, processes ...process) snapshot {
	return snapshot{at: at(ms), used: [2]size.MiB{used, used}, processes: processes}
}

func TestATasksUseIsTheSumOfItsProcesses(t *testing.T) {
	got := new(attribution).attribute(snap(0, 4100, proc(1, ann, 1000), proc(2, ann, 2000), proc(3, nil, 900)))
	must.Eq(t, 3000, got.inUse[ann])
	must.Eq(t, []Foreign{{3, "python", 900}}, got.foreign)
	must.Eq(t, 200, got.unowned)
	must.Eq(t, 1100, got.steady)
}

func TestFiguresThatCannotBeTrueAreNobodys(t *testing.T) {
	got := new(attribution).attribute(snap(0, 15000, unmeasured(proc(1, ann, 0)), proc(2, bob, 20000)))
	must.MapEmpty(t, got.inUse)
	must.Eq(t, 15000-2*share, got.unowned)
}

func unmeasured(p process) process {
	p.Used, p.Known = 0, false
	return p
}

func TestUnknownUseWithinAShareTakesNoFurtherRoom(t *testing.T) {
	var b attribution
	b.attribute(snap(0, 900))
	for _, ms := range []int{50, 5000} {
		got := b.attribute(snap(ms, 900+5000, unmeasured(proc(1, ann, 0))))
		must.Eq(t, 900, got.steady+got.fresh, must.Sprint("the desktop that was there before still counts"))
	}
	got := b.attribute(snap(5050, 900+5000))
	must.Eq(t, 5000, got.fresh, must.Sprint("what it leaves behind delays the next task"))
}

func TestAnEntryThatOutlivesItsProcessIsNotChargedToThePidsNextUser(t *testing.T) {
	dead, reused := proc(7, nil, 9000), proc(7, ann, 9000)
	dead.started, reused.started = "", "200"
	for name, between := range map[string]process{"seen alive": proc(7, nil, 9000), "seen dead": dead} {
		var b attribution
		b.attribute(snap(0, 9000, between))
		for ms := 50; ms <= 150; ms += 50 {
			must.MapEmpty(t, b.attribute(snap(ms, 9000, reused)).inUse, must.Sprint(name))
		}
		own := reused
		own.Used = 500
		must.Eq(t, 500, b.attribute(snap(200, 500, own)).inUse[ann])
	}
}

func TestAProcessMissedOnceInItsCgroupIsCountedAgain(t *testing.T) {
	var b attribution
	b.attribute(snap(0, 9000, proc(7, ann, 9000)))
	must.SliceEmpty(t, b.attribute(snap(50, 9000, proc(7, nil, 9000))).foreign)
	must.Eq(t, 9000, b.attribute(snap(100, 9000, proc(7, ann, 9000))).of(ann))
}

func TestLingeringMemoryStaysItsOwnersUntilItGoes(t *testing.T) {
	var b attribution
	b.attribute(snap(0, 9008, proc(1, ann, 4000), proc(2, bob, 5000)))
	b.attribute(snap(50, 9008, proc(2, bob, 5000)))
	got := b.attribute(snap(100, 9008))
	must.Eq(t, []size.MiB{4000, 5000, 8}, []size.MiB{got.of(ann), got.of(bob), got.unowned})

	got = b.attribute(snap(600, 5008))
	must.Eq(t, []size.MiB{0, 5000, 8}, []size.MiB{got.of(ann), got.of(bob), got.unowned})
	must.False(t, b.attribute(snap(650, 8)).settling())
}

func TestUnownedMemoryCountsAsSteadyOnlyOnceItHasStayed(t *testing.T) {
	var b attribution
	b.attribute(snap(0, 8))
	got := b.attribute(snap(1000, 908))
	must.Eq(t, []size.MiB{8, 900}, []size.MiB{got.steady, got.fresh})
	got = b.attribute(snap(3000, 908))
	must.Eq(t, []size.MiB{908, 0}, []size.MiB{got.steady, got.fresh})
}

func TestATotalThatMovesDuringTheReadInventsNoUnownedMemory(t *testing.T) {
	s := snap(0, 1008, proc(1, ann, 1000))
	s.used[1] = 21008
	must.Eq(t, 8, new(attribution).attribute(s).unowned)
}

func TestANeighbourThatMovesTheTotalDuringTheReadHidesNoLingeringMemory(t *testing.T) {
	for name, totals := range map[string][2]size.MiB{"allocates": {6000, 12000}, "frees": {12000, 6000}} {
		t.Run(name, func(t *testing.T) {
			during := snapshot{at: at(50), used: totals, processes: []process{proc(2, bob, 6000)}}

			var b attribution
			b.attribute(snap(0, 6000, proc(1, ann, 6000)))
			got := b.attribute(during)
			must.Eq(t, 6000, got.lingering[ann])
			must.Eq(t, 12000, got.used)

			// Memory of a process that was never listed must keep the next task out too.
			b = attribution{}
			b.attribute(snap(0, 0))
			got = b.attribute(during)
			must.Eq(t, []size.MiB{6000, 0}, []size.MiB{got.fresh, got.unowned})
		})
	}
}

func TestACardsOwnOverheadIsNotTakenForLingeringMemory(t *testing.T) {
	t.Run("after a read in which the total moved", func(t *testing.T) {
		var b attribution
		b.attribute(snap(0, 400))
		b.attribute(snapshot{at: at(50), used: [2]size.MiB{400, 6400}, processes: []process{proc(1, ann, 6000)}})
		got := b.attribute(snap(100, 400))
		must.MapEmpty(t, got.lingering)
		must.Eq(t, 400, got.steady)
	})
	t.Run("when it grows as a process ends", func(t *testing.T) {
		var b attribution
		b.attribute(snap(0, 6008, proc(1, ann, 6000)))
		got := b.attribute(snap(50, 108))
		must.MapEmpty(t, got.lingering)
		must.Eq(t, 108, got.unowned)
	})
}
