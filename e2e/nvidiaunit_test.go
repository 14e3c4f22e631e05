package e2e

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

func nvidiaBlock(count int, constraints ...string) string {
	return fmt.Sprintf("device \"nvidia/gpu\" {\ncount = %d\n%s\n}\n", count, strings.Join(constraints, "\n"))
}

func TestFleetUnchangedNVIDIAJobsShareCards(t *testing.T) {
	mixed := startMixedNode(t, []simcard.Spec{simcard.T4, simcard.RTX4090, simcard.RTX4090}, `unit = "nvidia"`)
	const t4 = "constraint {\nattribute = \"${device.model}\"\nvalue = \"Tesla T4\"\n}"
	large := deviceWhere("memory", ">=", "20 GiB")
	docker := func(resources, steps string) rig.Job {
		j := mixed.guestJob("docker", 0, steps)
		j.Resources = resources
		return j
	}

	t.Run("four share one card, under gpushare and under Docker", func(t *testing.T) {
		n := mixed.in(t)
		steps := "env GPUSHARE_MEMORY_MIB use 3GiB say ready await " + n.signal("done")
		rated := deviceWhere("power", ">", "100 W") + "\n" + deviceWhere("pci_bandwidth", ">", "10 GB/s") + "\n" + deviceWhere("cores_clock", ">", "1 GHz")
		runs := []run{
			n.submit(rig.Job{Steps: steps, Resources: nvidiaBlock(1, t4, rated)}),
			n.submit(rig.Job{Steps: steps, Resources: `device "nvidia/gpu/Tesla T4" {}`}),
			n.submit(docker(nvidiaBlock(1, t4), steps)),
			n.submit(docker(nvidiaBlock(1, deviceWhere("memory", "<", "20 GiB")), steps)),
		}
		for _, r := range runs {
			must.StrContains(t, r.prints("stdout", "ready"), "GPUSHARE_MEMORY_MIB=3663\n")
		}
		must.Len(t, 4, n.awaitLoad(4, 0).Cards[0].Holders)
		containsAll(t, n.gpushareSays("status"), "nvidia/gpu: 4 of 4 in use", "gpushare/share-spare: 0 of 4 in use")
		usage := regexp.MustCompile(`nvidia/gpu/Tesla T4\[GPU-\S+ +3072 / 3663 MiB`)
		eventually(t, func() error {
			out := n.nomadSays("alloc", "status", runs[0].alloc().ID)
			return expect(usage.MatchString(out), "no row of GPU memory in:\n%s", out)
		})
		fifth := n.submit(rig.Job{Steps: "use 3GiB", Resources: nvidiaBlock(1, t4)})
		n.isUnplaced(fifth)
		n.raise("done")
		for _, r := range append(runs, fifth) {
			r.succeeds()
		}
		must.Eq(t, 0, n.Sim.Card(0).FailedAllocations())
	})

	t.Run("a count is that many cards", func(t *testing.T) {
		n := mixed.in(t)
		// Nomad picks the instances at random, so most runs of this move a share.
		for range 2 {
			n.submit(rig.Job{Steps: tellGrant + "forever", Resources: nvidiaBlock(2, large)}).hasGrant(5984, n.Sim.Card(1), n.Sim.Card(2))
			containsAll(t, n.submit(docker(nvidiaBlock(2, large), "env NVIDIA_VISIBLE_DEVICES say told forever")).prints("stdout", "told"), n.Sim.Card(1).UUID, n.Sim.Card(2).UUID)
		}
		for _, card := range n.awaitLoad(8, 0).Cards[1:] {
			must.Eq(t, card.Usable, card.Booked)
			must.Eq(t, 4, card.DevicesInUse)
		}
		lone := n.submit(rig.Job{Steps: "use 1GiB", Resources: nvidiaBlock(2, t4)})
		must.StrContains(t, lone.fails().String(), `count = 2 of nvidia/gpu is that many cards, and this node has 1 of the model "Tesla T4"`)
	})
}
