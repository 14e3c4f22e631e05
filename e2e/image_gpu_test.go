package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/image/imagetest"
	"github.com/gpushare/gpushare/internal/rig"
	"github.com/gpushare/gpushare/internal/testenv"
)

// cdiHook finds the container's root as NVIDIA's hooks do, and leaves there what it saw of the task's variables.
const cdiHook = `#!/bin/sh -e
bundle=$(sed 's/.*"bundle":"\([^"]*\)".*/\1/')
root=$(sed 's/.*"root":{"path":"\([^"]*\)".*/\1/' "$bundle/config.json")
ln -s libcuda.so.999 "$root/usr/lib/libcuda.so.1"
echo "hook saw [$FROM_IMAGE] [$(echo "$PATH" | grep from-image)]" >"$root/hooked"
`

// writeCDISpec has the shape of what `nvidia-ctk cdi generate` writes, and names cards by index and by UUID.
func (n node) writeCDISpec(dir string) {
	type object = map[string]any
	file := func(name, text string) string {
		path := filepath.Join(dir, name)
		must.NoError(n.t, os.WriteFile(path, []byte(text), 0o755))
		return path
	}
	var devices, nodes []object
	for i := range 2 {
		card := n.Sim.Card(i)
		name := fmt.Sprint("nvidia", card.Minor)
		nodes = append(nodes, object{"path": "/dev/" + name, "hostPath": filepath.Join(n.Sim.DevRoot(), name)})
		// The indexes are the wrong way round, as they may be after a reboot.
		for _, name := range []string{fmt.Sprint(1 - i), card.UUID} {
			devices = append(devices, object{"name": name, "containerEdits": object{"env": []string{fmt.Sprintf("CARD_%d=%s", i, card.UUID)}}})
		}
	}
	// Neither a neighbour's node, nor one that this boot has not made, may matter.
	nodes = append(nodes, object{"path": "/dev/nvidia-modeset", "hostPath": filepath.Join(dir, "absent")})
	spec, err := json.Marshal(object{"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices, "containerEdits": object{
		"env": []string{"NVIDIA_VISIBLE_DEVICES=void"}, "deviceNodes": nodes,
		"hooks": []object{{"hookName": "createContainer", "path": file("hook", cdiHook), "args": []string{"hook"}}},
		"mounts": []object{{
			"hostPath": file("libcuda", "the node's libcuda\n"), "containerPath": "/usr/lib/libcuda.so.999",
			"options": []string{"ro", "nosuid", "nodev", "rbind", "rprivate"},
		}},
	}})
	must.NoError(n.t, err)
	file("nvidia.json", string(spec))
}

func TestImageSharesACard(t *testing.T) {
	registry, specs := imagetest.NewRegistry(t), t.TempDir()
	n := startNode(t, rig.NodeConfig{Cards: append(lingering(longLinger), oneCard...), Plugin: fmt.Sprintf(
		"cdi_spec_dirs = [%q]\npool {\nname = \"other\"\ncards = [\"1\"]\n}", specs)})

	t.Run("with no libc and no CDI spec, under the watchdog", func(t *testing.T) {
		n := n.in(t)
		if len(librariesOf(t, n.Sim.Workload())) > 0 {
			testenv.Missing(t, "a static libc, such as Fedora's glibc-static")
		}
		// The workload must stay beside the simulated card's state.
		bare := registry.Push(t, "bare:1", imagetest.Image{
			Layers: []imagetest.Layer{{imagetest.Symlink("app", n.Sim.Workload())}}, Config: v1.Config{Entrypoint: []string{"/app"}},
		}).Ref
		r := n.fromImage(bare, `args = ["env GPUSHARE_MEMORY_MIB", "devices", "use 1GiB", "await `+n.signal("grow")+`", "use 10GiB", "forever"]`, gpuBlock(""))
		r.prints("stdout", "GPUSHARE_MEMORY_MIB=6077\n"+n.Sim.Card(0).UUID+"\n")
		r.event("No NVIDIA libraries", "nvidia-ctk cdi generate")
		out, err := n.nomad("alloc", "exec", "-i=false", r.alloc().ID, "/app", "say", "inside").CombinedOutput()
		must.NoError(t, err)
		must.Eq(t, "inside\n", string(out))
		doctor, _ := n.gpushare("doctor") // its exit code depends on the machine
		containsAll(t, doctor, specs, "nvidia-ctk cdi generate")
		n.raise("grow")
		r.fails("GPU share exceeded", "10,240 MiB", quarterText)
	})

	t.Run("with PyTorch capped", func(t *testing.T) {
		n.in(t).fromImage(registry.Push(t, "python:1", pythonImage(t)).Ref, `args = ["-c", "import torch"]`, gpuBlock("")).
			outputIs("capped at 5565 MiB\n")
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

	t.Run("with libraries from CDI for the granted card only", func(t *testing.T) {
		n := n.in(t)
		n.writeCDISpec(specs)
		const script = `for f in /usr/lib/libcuda.so.1 /hooked; do read line <$f && echo "$line"; done
echo $NVIDIA_VISIBLE_DEVICES "[$CARD_0]" "[$CARD_1]" /dev/nvidia*`
		ref := registry.Push(t, "cuda:1", shellImage(t, v1.Config{
			Env: []string{"NVIDIA_VISIBLE_DEVICES=all", "FROM_IMAGE=1", "PATH=/from-image:/usr/bin:/bin"}, Cmd: []string{"sh", "-c", script},
		})).Ref
		granted, cardless, card := n.fromImage(ref, gpuBlock(`pool = "other"`)), n.fromImage(ref), n.Sim.Card(1)
		granted.outputIs(strings.Join([]string{
			"the node's libcuda", "hook saw [] []", fmt.Sprintf("void [] [%s] /dev/nvidia-uvm /dev/nvidia%d /dev/nvidiactl\n", card.UUID, card.Minor),
		}, "\n"))
		must.SliceEmpty(t, granted.succeeds().Messages("No NVIDIA libraries"))
		cardless.outputIs("all [] [] /dev/nvidia*\n")

		// As after an upgrade of NVIDIA's driver.
		must.NoError(t, os.Remove(filepath.Join(specs, "libcuda")))
		n.fromImage(ref, gpuBlock("")).fails("CDI spec", "out of date", "nvidia-ctk cdi generate")
	})
}
