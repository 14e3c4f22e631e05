package e2e

import (
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/imagetest"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

func TestImageSharesACard(t *testing.T) {
	registry := imagetest.NewRegistry(t)
	n, specs := cdiNode(t, lingering(longLinger), "")
	n.generateCDISpec(specs)

	t.Run("with no libc, under the watchdog", func(t *testing.T) {
		n := n.in(t)
		if len(librariesOf(t, n.Sim.Workload())) > 0 {
			testenv.Missing(t, "a static libc, such as Fedora's glibc-static")
		}
		// The workload must stay beside the simulated card's state.
		bare := registry.Push(t, "bare:1", imagetest.Image{
			Layers: []imagetest.Layer{{imagetest.Symlink("app", n.Sim.Workload())}}, Config: v1.Config{Entrypoint: []string{"/app"}},
		}).Ref
		r := n.fromImage(bare, `args = ["env GPUSHARE_MEMORY_MIB", "devices", "use 1GiB", "await `+n.signal("grow")+`", "use 10GiB", "forever"]`, gpuBlock(""))
		r.prints("stdout", "GPUSHARE_MEMORY_MIB=5984\n"+n.Sim.Card(0).UUID+"\n")
		out, err := n.nomad("alloc", "exec", "-i=false", r.alloc().ID, "/app", "say", "inside").CombinedOutput()
		must.NoError(t, err)
		must.Eq(t, "inside\n", string(out))
		n.raise("grow")
		r.fails("GPU share exceeded", "10,240 MiB", quarterText)
	})

	t.Run("with PyTorch capped", func(t *testing.T) {
		n.in(t).fromImage(registry.Push(t, "python:1", pythonImage(t)).Ref, `args = ["-c", "import torch"]`, gpuBlock("limiter = false")).
			outputIs("capped at 5216 MiB\n")
	})

	t.Run("and is rerun on a fresh layer", func(t *testing.T) {
		n := n.in(t)
		// The burst would not fit beside what the first hog left.
		n.awaitStatus(func(s control.Status) bool { return s.Cards[0].Lingering == 0 })
		script := `echo /work/* /local/*; : >/work/lost; : >/local/kept; exec ` + n.Sim.Workload() + " " + n.victimSteps("use 5GiB")
		victim := n.fromImage(registry.Push(t, "victim:1", shellImage(t,
			v1.Config{WorkingDir: "/work", Cmd: []string{"sh", "-c", script}}, imagetest.Layer{imagetest.File("work/built", "")})).Ref, gpuBlock(""))
		n.burst().fails("GPU share exceeded")
		victim.succeeds()
		victim.prints("stdout", "/work/built /local/*\nGPUSHARE_ATTEMPT=1\n/work/built /local/kept\nGPUSHARE_ATTEMPT=2\n")
	})
}
