package e2e

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/hashicorp/hcl"
	"github.com/hashicorp/hcl/hcl/ast"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/imagetest"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

func readExample(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("../example", path))
	must.NoError(t, err)
	return string(text)
}

// examplesIn lists a folder of example/, without the files' extensions.
func examplesIn(t *testing.T, folder string) (names []string) {
	t.Helper()
	entries, err := os.ReadDir(filepath.Join("../example", folder))
	must.NoError(t, err)
	for _, entry := range entries {
		must.StrContains(t, readExample(t, "README.md"), "("+folder+"/"+entry.Name()+")")
		name, _, _ := strings.Cut(entry.Name(), ".")
		names = append(names, name)
	}
	return names
}

// example submits a job of example/jobs, with these lines as its -var-file.
func (n node) example(name, variables string) run {
	n.t.Helper()
	return n.exampleIn(api.DefaultNamespace, name, variables)
}

func (n node) exampleIn(namespace, name, variables string) run {
	n.t.Helper()
	job, err := n.Cluster.Parse(readExample(n.t, "jobs/"+name+".nomad.hcl"), variables)
	must.NoError(n.t, err)
	job.Namespace = &namespace
	group := job.TaskGroups[0]
	group.Tasks[0].Name = rig.TaskName // where the harness looks for logs
	group.RestartPolicy = &api.RestartPolicy{Attempts: new(0), Mode: new("fail")}
	if group.Update != nil {
		group.Update.MinHealthyTime = new(time.Second)
	}
	group.Tasks[0].ShutdownDelay = min(group.Tasks[0].ShutdownDelay, slowness*10*time.Second)
	for _, service := range slices.Concat(group.Services, group.Tasks[0].Services) {
		service.Checks[0].Interval = time.Second
	}
	must.NoError(n.t, n.Run(patient(n.t), job))
	return run{n.Cluster.Follow(job), n.t}
}

// standInVLLM prints its arguments and answers every request.
const standInVLLM = `
import http.server, sys
print(*sys.argv[1:], flush=True)
flags = dict(arg.split("=") for arg in sys.argv[1:])
class Healthy(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer((flags["--host"], int(flags["--port"])), Healthy).serve_forever()
`

// standInImage runs a script with the Python of a conda environment that is among the node's host_paths.
func standInImage(t *testing.T, python, script string) imagetest.Image {
	return condaImage(t, python, v1.Config{Entrypoint: []string{python, "-c", script}})
}

// condaImage has a shell, and the libraries that a program needs from outside its conda environment.
func condaImage(t *testing.T, program string, config v1.Config) imagetest.Image {
	image := shellImage(t, config)
	for _, library := range librariesOf(t, program) {
		if !strings.HasPrefix(library.Name, filepath.Dir(filepath.Dir(program))) {
			image.Layers[0] = append(image.Layers[0], library)
		}
	}
	return image
}

func TestExampleJobs(t *testing.T) {
	python, registry := frameworksPython(t), imagetest.NewRegistry(t)
	env := filepath.Dir(filepath.Dir(python))
	n := startNode(t, rig.NodeConfig{
		Cards: twoCards, DevicePlugin: true, HostPaths: []string{env},
		// The examples ask for more RAM than they use, and than a small machine has.
		Client: fmt.Sprintf("memory_total_mb = 65536\nhost_volume \"torch-env\" {\npath = %q\nread_only = true\n}", env),
	})
	must.Eq(t, []string{"conda", "hello", "image", "model-router", "profile", "resumable", "sleep-llama", "sleep-ollama", "sleep-vllm", "train", "two-cards", "vllm"}, examplesIn(t, "jobs"))

	// The two public images need a card, so stand-ins take their place.
	pytorch := registry.Push(t, "pytorch:1", shellImage(t, v1.Config{},
		imagetest.Files(map[string]string{"usr/bin/python": "#!/bin/sh\necho $GPUSHARE_MEMORY_MIB MiB for $1"})))
	vllm := standInImage(t, python, standInVLLM)
	vllmImage, withPython := imageKey(registry.Push(t, "vllm:1", vllm).Ref), fmt.Sprintf("python = %q", python)

	service := n.example("vllm", vllmImage)
	profile := n.example("profile", withPython)
	for r, want := range map[run]string{
		n.example("hello", fmt.Sprintf("command = %q", n.Sim.Workload()+" use 2GiB")): "I have 5984 MiB of GPU-",
		n.example("image", imageKey(pytorch.Ref)):                                     "2048 MiB for -c",
		n.example("train", withPython):                                                "epoch 5 on cpu: loss 0.000",
		n.example("conda", ""):                                                        "/opt/envs/torch/lib/",
		profile:                                                                       "aten::mm",
	} {
		r.succeeds()
		r.prints("stdout", want)
	}
	trace, err := profile.succeeds().File(patient(t), "alloc/data/trace.json")
	must.NoError(t, err)
	must.StrContains(t, trace, "traceEvents")

	// (8,192 - 512) / (24,564 - 372)
	service.prints("stdout", "--gpu-memory-utilization=1 ")
	n.awaitDeployment(service, 0)
	service.prints("stdout", "--kv-cache-memory-bytes=2147483648 ")
	n.example("vllm", vllmImage+"model = \"another\"\nshare_gib = 10\ncache_gib = 3.5")
	n.awaitDeployment(service, 1)
	servers, err := service.Allocs(patient(t))
	must.NoError(t, err)
	servers = slices.DeleteFunc(servers, func(a rig.Alloc) bool { return a.DesiredStatus != api.AllocDesiredStatusRun })
	must.Len(t, 2, servers)
	for _, server := range servers {
		logs, err := server.Logs(patient(t), "stdout")
		must.NoError(t, err)
		containsAll(t, logs+server.String(), "--kv-cache-memory-bytes=3758096384 ", "GPU share granted: 10,240 MiB")
	}
	service.stop()

	both := n.example("two-cards", withPython)
	both.succeeds()
	both.prints("stdout", "sum 3 over cards 0,1")
}

func (n node) awaitDeployment(r run, version uint64) {
	n.t.Helper()
	eventually(n.t, func() error {
		d, _, err := n.Cluster.API.Jobs().LatestDeployment(r.ID, &api.QueryOptions{Namespace: r.Namespace})
		return expect(d != nil && d.JobVersion == version && d.Status == api.DeploymentStatusSuccessful, "the deployment is %+v: %v", d, err)
	})
}

// driverConfigOf returns what an agent's config has inside the driver's config block.
func driverConfigOf(t *testing.T, text string) string {
	t.Helper()
	file, err := hcl.Parse(text)
	must.NoError(t, err)
	plugins := file.Node.(*ast.ObjectList).Filter("plugin")
	must.Len(t, 1, plugins.Filter("nomad-device-gpushare").Items)
	driver := plugins.Filter("nomad-driver-gpushare").Items
	must.Len(t, 1, driver)
	config := driver[0].Val.(*ast.ObjectType).List.Filter("config").Items[0].Val.(*ast.ObjectType)
	return text[config.Lbrace.Offset+1 : config.Rbrace.Offset]
}

func TestExampleAgents(t *testing.T) {
	t.Parallel()
	// The rig writes host_paths itself, and a test takes no fixed port.
	hostPaths, anyPort := regexp.MustCompile(`host_paths += (\[.*\])`), strings.NewReplacer(":9464", ":0")
	// What `gpu {}` gets in the default pool, and card 1's pool.
	want := map[string][2]string{"desktop": {"11,584 MiB", "default"}, "lab": {quarterText, "class"}, "cluster": {quarterText, "default"}}
	must.Eq(t, slices.Sorted(maps.Keys(want)), examplesIn(t, "agents"))
	for name, want := range want {
		t.Run(name, func(t *testing.T) {
			path := "agents/" + name + ".hcl"
			config := driverConfigOf(t, readExample(t, path))
			var paths struct {
				List []string `hcl:"host_paths"`
			}
			must.NoError(t, hcl.Decode(&paths, config))
			n := startNode(t, rig.NodeConfig{
				Cards: twoCards, Plugin: anyPort.Replace(hostPaths.ReplaceAllString(config, "")),
				Prepare: func(n *rig.Node, c *rig.NodeConfig) error {
					for _, typed := range paths.List {
						c.HostPaths = append(c.HostPaths, n.Dir+typed)
						if err := os.MkdirAll(n.Dir+strings.TrimSuffix(typed, ":rw"), 0o755); err != nil {
							return err
						}
					}
					return nil
				},
			})
			out, err := n.nomad("config", "validate", filepath.Join("../example", path)).CombinedOutput()
			must.NoError(t, err, must.Sprint(string(out)))
			n.share("", "use 1GiB forever").event("GPU share granted", want[0])
			n.awaitStatus(func(s control.Status) bool { return s.Cards[1].Pool == want[1] && len(s.Notes) == 0 })
		})
	}
}
