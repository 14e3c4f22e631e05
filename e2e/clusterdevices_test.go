package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	view "github.com/gpushare/gpushare/internal/cluster"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// wholeCards stands in for nomad-device-nvidia: one group for a model, and a card's UUID as its id.
type wholeCards struct{}

func init() {
	if filepath.Base(os.Args[0]) == "nomad-device-gpushare" {
		nomadplugin.ServeDevice(wholeCards{})
		os.Exit(0)
	}
}

func (wholeCards) Schema() nomadplugin.Schema {
	return nomadplugin.SchemaOf[struct {
		StateDir string `json:"state_dir"`
	}]()
}

func (wholeCards) Configure(nomadplugin.Config, nomadplugin.Host) error { return nil }

func (wholeCards) Fingerprint(ctx context.Context, send func([]nomadplugin.DeviceGroup) error) error {
	err := send([]nomadplugin.DeviceGroup{{
		Vendor: "nvidia", Type: "gpu", Name: "NVIDIA A30", Attributes: map[string]nomadplugin.Attribute{"memory": 24 * size.GiB},
		Instances: []nomadplugin.DeviceInstance{{ID: "GPU-whole-0"}, {ID: "GPU-whole-1", Problem: "it fell off the bus"}},
	}})
	<-ctx.Done()
	return err
}

func (wholeCards) Reserve(ids []string) (map[string]string, []nomadplugin.Device, error) {
	return map[string]string{"NVIDIA_VISIBLE_DEVICES": strings.Join(ids, ",")}, nil, nil
}

func (wholeCards) Stats(ctx context.Context, _ time.Duration, _ func([]nomadplugin.DeviceUsage) error) error {
	<-ctx.Done()
	return nil
}

func withWholeCards(n *rig.Node, config *rig.NodeConfig) error {
	self, err := os.Executable()
	config.PluginDir, config.DevicePlugin = filepath.Join(n.Dir, "plugins"), true
	return errors.Join(err, os.Mkdir(config.PluginDir, 0o755), os.Symlink(self, filepath.Join(config.PluginDir, "nomad-device-gpushare")),
		os.Symlink(filepath.Join(n.Cluster.PluginDir, "nomad-driver-gpushare"), filepath.Join(config.PluginDir, "nomad-driver-gpushare")))
}

func TestFleetClusterStatusShowsNVIDIAJobsSpareDevicesAndSkippedCards(t *testing.T) {
	group := startTeam(t)
	c := group.Cluster
	ours := nodeOf(t, c, rig.NodeConfig{
		Cards: []simcard.Spec{simcard.RTX4090, simcard.RTX4090, simcard.T4, simcard.RTX4060, simcard.T4}, DevicePlugin: true,
		Plugin: `unit = "nvidia"
			ignored_gpu_ids = ["3"]
			pool {
				name  = "class"
				cards = ["2"]
				unit  = "gib"
				spare = 2
			}`,
		Prepare: func(n *rig.Node, _ *rig.NodeConfig) error { n.Sim.Card(4).Set(simcard.MIG); return nil },
	})
	theirs := nodeOf(t, c, rig.NodeConfig{Drivers: []string{"raw_exec"}, Prepare: withWholeCards})
	must.NoError(t, errors.Join(ours.WaitDevices(patient(t), 3), theirs.WaitDevices(patient(t), 2)))
	device := func(name string, count int, more string) string {
		return fmt.Sprintf("device %q {\ncount = %d\n%s\n}\n", name, count, more)
	}
	row := func(r run) string { return fmt.Sprintf("%s/work %.8s running", r.ID, r.alloc().ID) }
	pair := ours.submit(rig.Job{Steps: "use 1GiB forever", Resources: device("nvidia/gpu", 2, "")})
	spare := ours.submit(rig.Job{Steps: "use 1GiB forever", Resources: device("gpushare/class-gib-spare", 5, "")})
	ours.submit(rig.Job{Steps: "use 1GiB forever", Resources: device("gpushare/class-gib", 3, "")})
	whole := theirs.submit(rig.Job{Driver: "raw_exec", Shell: "exec sleep 1000", Resources: device("nvidia/gpu", 1, "")})
	theirs.submit(rig.Job{Name: "next", Exact: true, Driver: "raw_exec", Shell: "true", Resources: device("nvidia/gpu", 1, "")})

	fits := map[string]string{
		device("gpu", 1, ""):                                                              view.FitYes,
		device("nvidia/gpu", 2, ""):                                                       view.FitYes,
		device("nvidia/gpu", 3, ""):                                                       view.FitNever,
		device("nvidia/gpu/NVIDIA A30", 2, ""):                                            view.FitClosed,
		device("nvidia/gpu/Tesla T4", 1, ""):                                              view.FitNever,
		device("nvidia/gpu", 1, deviceWhere("power", ">", "90 W")):                        view.FitYes,
		device("nvidia/gpu", 1, deviceWhere("power", ">", "1 kW")):                        view.FitNever,
		device("nvidia/gpu", 1, deviceWhere("pci_bandwidth", ">", "9 GB/s")):              view.FitYes,
		device("class-gib-spare", 14, ""):                                                 view.FitYes,
		device("gpushare/class-gib-spare", 15, ""):                                        view.FitNever,
		device("gpushare/class-gib", 14, "") + device("gpushare/class-gib-spare", 14, ""): view.FitYes,
		device("gpushare/class-gib", 14, "") + device("gpushare/class-gib", 1, ""):        view.FitNever,
	}
	blocked, asked := &api.Job{ID: new("blocked"), Type: new("batch")}, map[string]string{}
	for resources := range fits {
		// More RAM than any node has keeps it blocked.
		job, err := ours.Parse(rig.Job{Shell: "true", Resources: resources, RAM: 1 << 30})
		must.NoError(t, err)
		job.TaskGroups[0].Name, asked[*job.ID] = job.ID, resources
		blocked.TaskGroups = append(blocked.TaskGroups, job.TaskGroups[0])
	}
	must.NoError(t, c.Run(patient(t), blocked))

	l := laptop{t, c.Address, c.Token, c.Env()}
	shared := "healthy booked 5,984 of 23,936 MiB nvidia/gpu: 1 of 4 spare gpushare/share-spare: 0 of 4 TASK ALLOC STATE USED SHARE BUSY " + row(pair)
	text := l.sees(
		"Card 0 NVIDIA GeForce RTX 4090 pool default "+shared, "Card 1 NVIDIA GeForce RTX 4090 pool default "+shared,
		"booked 8,192 of 14,654 MiB gpushare/class-gib: 3 of 14 spare gpushare/class-gib-spare: 5 of 28", row(spare),
		"Card 3 skipped: this NVIDIA GeForce RTX 4060 is in the agent's ignored_gpu_ids", "Card 4 skipped: it is in MIG mode",
		"Card GPU-whole-0 NVIDIA A30 healthy whole nvidia/gpu: 1 of 1, from nomad-device-nvidia TASK ALLOC STATE USED SHARE BUSY (raw_exec) "+row(whole),
		"Card GPU-whole-1 NVIDIA A30 unhealthy it fell off the bus", "next/group 1 of nvidia/gpu", "Fits: The cards of "+theirs.Name+" can",
		"3 of nvidia/gpu, which is that many cards of one model, and no node that it may use has more than 2", "nvidia/gpu/NVIDIA GeForce RTX 4090.",
		fmt.Sprint("Waiting in Nomad: ", len(fits)+1))
	must.StrNotContains(t, text, "partial view")
	v := l.view()
	for _, b := range slices.DeleteFunc(v.Blocked, func(b view.Blocked) bool { return b.Job != "blocked" }) {
		must.Eq(t, fits[asked[b.Group]], b.Fit, must.Sprint(asked[b.Group], b.FitReason))
	}
	must.Len(t, 3, v.Nodes[0].Cards)
	must.Len(t, 2, v.Nodes[0].Skipped)
	must.Eq(t, 24*size.GiB, *v.Nodes[1].Cards[0].Total)

	// A token that may not read nodes is not told whose cards these are.
	own := group.member(t, api.DefaultNamespace).gpushare("status", "-cluster").stdout
	containsAll(t, strings.Join(strings.Fields(own), " "), "(raw_exec) "+row(whole), row(pair), row(spare), "next/group 1 of nvidia/gpu")
	must.StrNotContains(t, own, "has no report")
	must.NoError(t, c.Follow(blocked).Stop(patient(t), true))
}
