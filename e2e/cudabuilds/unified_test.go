package cudabuilds

import (
	"fmt"
	"os/exec"
	"strconv"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// llama.cpp takes what is free from /proc/meminfo there, and Ollama from NVML if that answers.
func TestOnAGB10ProgramsGetTheirShareOnce(t *testing.T) {
	t.Parallel()
	const own, budget size.MiB = 4096, 3072
	for name, p := range map[string]program{"llama.cpp": llamaCpp, "Ollama": ollama("ollama-0.17")} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var host *simcard.Host
			card := simcard.GB10
			card.Linger = 0
			n := startNodeWith(t, rig.NodeConfig{Cards: []simcard.Spec{card}, Prepare: func(n *rig.Node, config *rig.NodeConfig) (err error) {
				if host, err = n.Sim.Card(0).NewHost(); err != nil {
					return err
				}
				t.Cleanup(func() { must.NoError(t, host.Close()) })
				config.BeforeStart = host.Enter
				return host.Set(3*size.GiB, 60*size.GiB)
			}})
			mounted := n.Sim.Signal("mounted")
			k := n.submit(share(own), fmt.Sprintf("export DONE=%s\n%s\n%s", n.Sim.Signal("done"), n.workload("stamp ready await "+mounted), p(n, own)))

			// A sandbox has a /proc of its own.
			k.says("ready")
			waiting, err := lab.Awaiting(n.Node, mounted)
			must.NoError(t, err)
			out, err := exec.CommandContext(n.ctx, "nsenter", "--mount", "--pid", "--target", strconv.Itoa(waiting.PID), "mount", "--bind", host.Path(), "/proc/meminfo").CombinedOutput()
			must.NoError(t, err, must.Sprintf("%s", out))
			n.raise("mounted")

			choice := k.says("chose")[0]
			n.raise("done")
			k.succeeds()
			peak := n.card.MostUsed() - card.Unowned
			must.Between(t, budget-768+card.Context, peak, own, must.Func(k.describe))
			t.Logf("simulated GB10, a share of %v: %s, and a peak of %v", own, choice, peak)
		})
	}
}
