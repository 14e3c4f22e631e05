package e2e

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

func TestFleetSpareDevices(t *testing.T) {
	t.Parallel()
	var nodes []node
	for range 3 {
		nodes = append(nodes, anotherNode(t, rig.NodeConfig{
			Cards: oneCard, DevicePlugin: true, Drivers: []string{"raw_exec"},
			Prepare: func(n *rig.Node, c *rig.NodeConfig) error {
				c.Client = fmt.Sprintf("meta {\nsimcard = %q\n}", n.Sim.Dir())
				return nil
			},
		}))
	}

	t.Run("a sweep of separate jobs spreads, and an ordinary job takes only the room that it needs", func(t *testing.T) {
		var sweep []run
		for range 18 {
			sweep = append(sweep, submitAcross(t, nodes, rig.Job{Steps: "use 2GiB say ready forever", Resources: deviceBlock("gib-spare", 3), RAM: 32}))
		}
		placed := map[string]int{}
		for _, r := range sweep {
			r.prints("stdout", "ready")
			placed[r.alloc().NodeID]++
		}
		// A card has room for seven.
		must.MapLen(t, 3, placed)
		must.LessEq(t, 7, slices.Max(slices.Collect(maps.Values(placed))))

		ordinary := submitAcross(t, nodes, rig.Job{Steps: "use 13GiB say ready forever", Resources: deviceBlock("gib", 14)})
		ordinary.prints("stdout", "ready")
		id := ordinary.alloc().NodeID
		n := nodes[slices.IndexFunc(nodes, func(n node) bool { return n.NodeID == id })].in(t)
		card := n.awaitLoad(1+3, placed[id]-3).Cards[0]
		must.Eq(t, control.DeviceCount{Device: "gpushare/gib", Devices: 23, DevicesInUse: 14}, card.DeviceCount)
		must.Eq(t, &control.DeviceCount{Device: "gpushare/gib-spare", Devices: 23, DevicesInUse: 3 * placed[id]}, card.Spare)
		for _, r := range append(sweep, ordinary) {
			r.stop()
		}
		for _, n := range nodes {
			n.in(t).awaitStatus(func(s control.Status) bool { return s.Cards[0].Room == s.Cards[0].Usable })
		}
	})

	t.Run("a spare task yields to any other, and resumes in its allocation", func(t *testing.T) {
		t.Parallel()
		n := nodes[0].in(t)
		spare := n.submit(rig.Job{Steps: "use 19GiB env GPUSHARE_ATTEMPT forever", Resources: deviceBlock("gib-spare", 20), Config: gpuBlock("priority = 100")})
		spare.prints("stdout", "GPUSHARE_ATTEMPT=1")
		for i, j := range []rig.Job{{Resources: deviceBlock("gib", 20), Config: gpuBlock("priority = 1\npreemptible = true")}, {Config: gpuBlock(`memory = "20GiB"`)}} {
			j.Steps = "use 19GiB"
			n.submit(j).succeeds()
			spare.prints("stdout", fmt.Sprint("GPUSHARE_ATTEMPT=", i+2))
		}
		spare.event("Yielding", "this task has only spare devices")
		allocs, err := spare.Allocs(patient(t))
		must.NoError(t, err)
		must.Len(t, 1, allocs)
		must.Eq(t, api.AllocClientStatusRunning, allocs[0].ClientStatus)
		must.Eq(t, 0, n.Sim.Card(0).FailedAllocations())
	})

	t.Run("another driver's task has a spare task's room before it starts, and is stopped if it is spare itself", func(t *testing.T) {
		t.Parallel()
		n := nodes[1].in(t)
		guest := func(kind, steps string) run {
			return n.submit(rig.Job{Driver: "raw_exec", Steps: "-card 0 " + steps, Resources: deviceBlock(kind, 20)})
		}
		wasStopped := func(r run) {
			code, _ := r.fails().Exit()
			must.Eq(t, 137, code)
			r.hasReport("this task has only spare devices", "gpushare killed it")
		}
		spare := guest("gib-spare", "use 19GiB forever")
		n.awaitHolder(spare, 19*size.GiB)
		ordinary := guest("gib", "use 19GiB await "+n.signal("done"))
		wasStopped(spare)
		n.awaitHolder(ordinary, 19*size.GiB)
		// One that Nomad starts on the full card cannot stay.
		wasStopped(guest("gib-spare", "forever"))
		n.raise("done")
		ordinary.succeeds()
		must.Eq(t, 0, n.Sim.Card(0).FailedAllocations())
	})

	t.Run("a spare task may learn its size and borrow", func(t *testing.T) {
		t.Parallel()
		n := nodes[2].in(t)
		for _, gpu := range []string{`memory = "auto"`, `memory_max = "12GiB"`} {
			n.submit(rig.Job{Steps: "use 9GiB", Resources: deviceBlock("gib-spare", 2), Config: gpuBlock(gpu)}).succeeds()
		}
		n.submit(rig.Job{Steps: "use 1GiB", Resources: deviceBlock("gib", 2), Config: gpuBlock(`memory = "auto"`)}).fails("already gives the share")
	})
}

func TestFleetOneOwnersWaitersStrandNoDevices(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard, DevicePlugin: true, Plugin: `max_per_owner = "8GiB"`})
	submit := func(owner string, gib int) run {
		return n.submit(rig.Job{Steps: "use 1GiB say ready await " + n.signal(owner), Resources: deviceBlock("gib", gib), Config: gpuBlock(fmt.Sprintf("owner = %q", owner))})
	}
	greedy := []run{submit("greedy", 7), submit("greedy", 7), submit("greedy", 7)}
	n.awaitLoad(1, 2)
	others := []run{submit("first", 8), submit("second", 8)}
	for _, r := range others {
		r.prints("stdout", "ready")
	}
	must.StrContains(t, n.gpushareSays("status"), "gpushare/gib: 37 of 37 in use, 14 by tasks that wait for max_per_owner")
	laptop{t: t, address: n.Cluster.Address}.sees("gpushare/gib: 37 of 37")

	n.raise("greedy")
	for _, r := range greedy {
		r.succeeds()
	}
	// The others keep the instances that they got, and Nomad still counts those.
	n.isUnplaced(submit("third", 8))
	submit("fourth", 7).prints("stdout", "ready")
	must.StrContains(t, n.gpushareSays("status"), "gpushare/gib: 23 of 23 in use\n")
}
