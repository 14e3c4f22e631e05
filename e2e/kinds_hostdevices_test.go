package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/testbed/rig"
)

func TestKindsHostDevicesReachTasksWithACard(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: twoCards, Prepare: func(n *rig.Node, config *rig.NodeConfig) error {
		config.Plugin = "host_devices = " + rig.List(n.Sim.DevRoot()+"/infiniband/uverbs*")
		return nil
	}})
	// The nodes come after the agent's start. Linux keeps their major for local use, so no driver is behind them.
	folder := filepath.Join(n.Sim.DevRoot(), "infiniband")
	must.NoError(t, os.Mkdir(folder, 0o755))
	for minor, name := range []string{"uverbs0", "umad0"} {
		must.NoError(t, unix.Mknod(filepath.Join(folder, name), unix.S_IFCHR, int(unix.Mkdev(61, uint32(minor)))))
		must.NoError(t, os.Chmod(filepath.Join(folder, name), 0o666))
	}
	// "No such device" is the kernel's answer once the task's cgroup has let the open through.
	const opened, refused = "No such device or address\n", "Operation not permitted\n"
	open := func(path string) string { return fmt.Sprintf("cat %s 2>&1 | sed 's/.*: //'\n", path) }
	with := n.submit(rig.Job{Config: gpuBlock(""), Shell: "ls /dev/infiniband\n" + open("/dev/infiniband/uverbs0") + open(folder+"/umad0")})
	without := n.submit(rig.Job{Shell: "ls /dev | grep infiniband\n" + open(folder+"/uverbs0")})
	with.outputIs("uverbs0\n" + opened + refused)
	without.outputIs(refused)
	containsAll(t, n.gpushareSays("doctor"), "every task with a card gets /dev/infiniband/uverbs0\n")

	must.NoError(t, os.Symlink(fmt.Sprint("../nvidia", n.Sim.Card(1).Minor), filepath.Join(folder, "uverbs1")))
	n.submit(rig.Job{Config: gpuBlock(""), Shell: "ls /dev/infiniband"}).outputIs("uverbs0\n")
	said, err := n.gpushare("doctor")
	must.Error(t, err)
	containsAll(t, said, "uverbs1, which would give every task a card")
}
