package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// A mount namespace is a copy of every task's mounts, so one for each waiter would cost the square of the queue's length.
func TestOnlyARunningTasksSupervisorHasAMountNamespace(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	n.share("fraction = 1\npreemptible = true", "say ready forever").whenRunning()
	n.share("fraction = 1\npriority = 90", "say ready forever").whenRunning()
	n.share("fraction = 1", "forever")
	n.awaitLoad(1, 2)

	driver, err := lab.Driver(n.Node)
	must.NoError(t, err)
	hosts, err := os.Readlink(fmt.Sprintf("/proc/%d/ns/mnt", driver.PID))
	must.NoError(t, err)
	eventually(t, func() error {
		supervisors, _ := lab.WithArgument(n.Node, sandbox.SupervisorName)
		own := map[string]bool{}
		for _, s := range supervisors {
			threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/ns/mnt", s.PID))
			for _, thread := range threads {
				if namespace, err := os.Readlink(thread); err == nil && namespace != hosts {
					own[namespace] = true
				}
			}
		}
		return expect(len(supervisors) == 3 && len(own) == 1, "%d supervisors have the namespaces %v", len(supervisors), own)
	})
}
