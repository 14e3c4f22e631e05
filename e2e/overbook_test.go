package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

func (n node) rawExec(resources, steps string) run {
	n.t.Helper()
	return n.submit(rig.Job{Driver: "raw_exec", Steps: "-card 0 " + steps, Resources: resources})
}

func TestFleetNoGuestOverbooksACardWhenItsOwnersWaiterGetsItsTurn(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard, DevicePlugin: true, Drivers: []string{"raw_exec"}, Plugin: `max_per_owner = "8GiB"`})
	greedy := func(name string) run {
		return n.submit(rig.Job{Steps: "use 1GiB say ready await " + n.signal(name), Resources: deviceBlock("gib", 7)})
	}
	guest := func(name string, gib int) run {
		return n.rawExec(deviceBlock("gib", gib), "use 1GiB say ready await "+n.signal(name))
	}
	first := greedy("first")
	first.prints("stdout", "ready")
	second, cancelled := greedy("second"), greedy("cancelled")
	n.awaitLoad(1, 2)
	large := guest("large", 16)
	large.prints("stdout", "ready")
	blocked := guest("blocked", 7)
	n.isUnplaced(blocked)

	// A waiter that goes leaves no room, so Nomad must see none.
	cancelled.stop()
	cancelled.await(rig.Ended)
	n.awaitLoad(2, 1)
	probe := guest("probe", 1)
	n.isUnplaced(probe)
	allocs, err := blocked.Allocs(patient(t))
	must.NoError(t, err)
	must.SliceEmpty(t, allocs)
	probe.stop()

	// Nomad gives the room to the blocked job, and cannot know that the second task is free to start now.
	freed := time.Now()
	n.raise("first")
	blocked.await(rig.Started)
	// On a busy machine the guest may come later than the second task holds back, and is then killed.
	if time.Since(freed) < 2*time.Second {
		n.awaitHolder(blocked, 1024)
		must.Len(t, 1, n.awaitStatus(func(control.Status) bool { return true }).Queue)
	}
	n.awaitStatus(func(s control.Status) bool { return s.Cards[0].Booked <= s.Cards[0].Usable })
	n.raise("blocked")
	n.raise("second")
	second.succeeds()
}

func TestFleetAGuestWhoseFreeSharesAreAllOnOneCardIsStopped(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: twoCards, DevicePlugin: true, Drivers: []string{"raw_exec"}, Plugin: "unit = \"nvidia\"\nruns_per_card = 2"})
	byAlloc := map[string]run{}
	for range 4 {
		r := n.submit(rig.Job{Steps: "use 1GiB say ready forever", Resources: nvidiaBlock(1)})
		byAlloc[r.alloc().ID] = r
	}
	for _, h := range n.awaitLoad(4, 0).Cards[0].Holders {
		byAlloc[h.Alloc].stop()
	}
	n.awaitLoad(2, 0)

	guest := n.rawExec(nvidiaBlock(2), "forever")
	code, _ := guest.fails().Exit()
	must.Eq(t, 137, code)
	guest.hasReport("No room on the card", "gpushare killed it")
	// One share finds the card that has room, whichever instance Nomad gives it.
	n.awaitHolder(n.rawExec(nvidiaBlock(1), "use 1GiB forever"), 1024)

	t.Run("doctor names a clash with nomad-device-nvidia", func(t *testing.T) {
		n := n.in(t)
		must.StrContains(t, n.doctor(), "only gpushare offers it")
		must.NoError(t, os.WriteFile(filepath.Join(n.DataDir(), "plugins", "nomad-device-nvidia"), nil, 0o755))
		must.StrContains(t, n.doctor(), "clashes with nomad-device-nvidia")
	})
}

func TestFleetSpareTasksOutlastAChangeOfConfig(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard, DevicePlugin: true, Plugin: "devices_only = true\nspare = 1\nreserved_memory = \"256MiB\""})

	job := n.sleeperJob(12, `after = "1h"`)
	job.Config, job.Resources = strings.Replace(job.Config, gpuBlock(`memory = "12GiB"`), "", 1), deviceBlock("gib-spare", 13)
	service := n.sleeper(job).awaitHealthy()
	service.answers("/", 200)
	ordinary := n.submit(rig.Job{Steps: "use 19GiB say ready await " + n.signal("done"), Resources: deviceBlock("gib", 20)})
	ordinary.prints("stdout", "ready")
	woken := make(chan string)
	go func() {
		status, _, err := service.get("/")
		woken <- fmt.Sprint(status, err)
	}()
	must.StrContains(t, n.awaitLoad(1, 1).Queue[0].InTheWay, ordinary.ID)
	n.raise("done")
	ordinary.succeeds()
	must.Eq(t, "200 <nil>", <-woken)
	service.stop()

	// The card is now smaller than the task's share. Nobody else needs it, and the task could never start again.
	whole := n.submit(rig.Job{Steps: "use 1GiB env GPUSHARE_ATTEMPT await " + n.signal("end"), Resources: deviceBlock("gib-spare", 23)})
	whole.prints("stdout", "GPUSHARE_ATTEMPT=1")
	n.restartEdited("256MiB", "2GiB")
	n.awaitNode(func(v *api.Node) bool {
		return slices.ContainsFunc(v.NodeResources.Devices, func(d *api.NodeDeviceResource) bool { return len(d.Instances) == 21 })
	})
	n.raise("end")
	must.SliceEmpty(t, whole.succeeds().Messages("Yielding"))
}
