package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// These are the frameworks' CPU builds, which is as far as a simulated card goes.
func TestFrameworksAndTheirWorkersRunUnderTheSeccompFilter(t *testing.T) {
	python := frameworksPython(t)
	n := startNode(t, rig.NodeConfig{Cards: oneCard, HostPaths: []string{filepath.Dir(filepath.Dir(python))}})
	script, err := os.ReadFile("testdata/workers.py")
	must.NoError(t, err)
	// One at a time, as each keeps two cores busy.
	for framework, result := range map[string]string{"torch": "[4950, 3, 3]", "jax": "[2, 4]", "catboost": "[10, 20]"} {
		n.runCases([]jobCase{{framework, rig.Job{
			Shell:  fmt.Sprintf("grep Seccomp: /proc/self/status; exec %s /local/workers.py %s fork spawn", python, framework),
			Config: noNetwork + gpuBlock(""), RAM: 2048,
			Task: templateBlock("local/workers.py", string(script)) + `env { GLOO_SOCKET_IFNAME = "lo" }`,
		}, succeedsWith("Seccomp:\t2", "fork "+result, "spawn "+result)}})
	}
}
