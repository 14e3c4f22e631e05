package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/imagetest"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// These tests run jobs under Nomad's `exec` driver and under ours, and expect the same of both.

// Landlock would keep Nomad's downloader from its own libraries, where those are not the system's.
const plainDownloads = "artifact {\ndisable_filesystem_isolation = true\n}\n"

// smallChroot spares `exec` copying the whole system for each task.
func smallChroot(t *testing.T, programs ...string) string {
	files := map[string]string{"/etc/passwd": "/etc/passwd"}
	for _, entry := range programLayer(t, append(programs, "sh")...) {
		path := filepath.Join("/", entry.Name)
		source, err := filepath.EvalSymlinks(path)
		must.NoError(t, err)
		files[source] = path
	}
	hcl := "chroot_env {\n"
	for source, target := range files {
		hcl += fmt.Sprintf("%q = %q\n", source, target)
	}
	return hcl + "}\n"
}

func otherTask(name, driver, hook, script, more string) string {
	return fmt.Sprintf("task %q {\ndriver = %q\nlifecycle {\nhook = %q\n}\nconfig {\ncommand = \"/bin/sh\"\nargs = %s\n}\n%s\n}\n",
		name, driver, hook, rig.List("-c", script), more)
}

func addToCache(dir string) string {
	return fmt.Sprintf("cd %s && mkdir -p cache && echo line >>cache/index && cat cache/index", dir)
}

// again submits a new version of the job, and returns the output of its allocation.
func (n node) again(r run, j rig.Job) string {
	n.t.Helper()
	j.Name, j.Exact, j.Task = r.ID, true, j.Task+"\nmeta {\nversion = 2\n}"
	n.submit(j)
	a := r.await(func(a rig.Alloc) bool { return a.JobVersion == 1 && rig.Started(a) })
	var logs string
	eventually(n.t, func() (err error) {
		logs, err = a.Logs(patient(n.t), "stdout")
		return expect(strings.Contains(logs, "end"), "it printed %q (%v)", logs, err)
	})
	return logs
}

func (n node) dynamicVolume(name, parameters string) string {
	spec := filepath.Join(n.Dir, name+".hcl")
	must.NoError(n.t, os.WriteFile(spec, fmt.Appendf(nil, `type = "host"
		name = %q
		plugin_id = "mkdir"
		node_id = %q
		capability {
			access_mode = "single-node-multi-writer"
			attachment_mode = "file-system"
		}
		parameters {
			%s
		}`, name, n.awaitNode(func(*api.Node) bool { return true }).ID, parameters), 0o644))
	n.nomadSays("volume", "create", spec)
	return strings.Replace(groupVolume(name), "\n}", "\naccess_mode = \"single-node-multi-writer\"\nattachment_mode = \"file-system\"\n}", 1)
}

func TestJobsFromExecKeepTheirDataAndReadTheirFiles(t *testing.T) {
	t.Parallel()
	for _, driver := range []string{"exec", "gpushare"} {
		t.Run(driver, func(t *testing.T) {
			n := startNode(t, rig.NodeConfig{Drivers: []string{"exec"}, Prepare: func(n *rig.Node, config *rig.NodeConfig) error {
				openFolder(t, filepath.Join(n.Dir, "volume"))
				config.Client = hostVolume("models", filepath.Join(n.Dir, "volume")) + plainDownloads + smallChroot(t, "mkdir", "cat", "sleep")
				return nil
			}})
			for name, j := range map[string]rig.Job{
				"a host volume": {Shell: addToCache("/models"), Group: groupVolume("models"), Task: volumeMount("models", "/models", "")},
				"a sticky disk": {Shell: addToCache("/alloc/data") + " >/dev/null && " + addToCache("/local"), Group: "ephemeral_disk {\nsticky = true\n}"},
			} {
				j.Driver, j.Type, j.Shell = driver, "service", j.Shell+"; echo end; exec sleep 1000"
				first := n.submit(j)
				first.prints("stdout", "line\nend\n")
				must.Eq(t, "line\nline\nend\n", n.again(first, j), must.Sprint(name))
			}

			secret := imagetest.File("key", "fetched\n")
			secret.Mode = 0o600
			archive := imagetest.Layer{secret}.Tar(t)
			files := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(archive) }))
			t.Cleanup(files.Close)
			n.runCases([]jobCase{
				{"what a prestart task wrote", rig.Job{
					Driver: driver, Shell: addToCache("/alloc"), Group: otherTask("before", driver, "prestart", addToCache("/alloc"), ""),
				}, succeedsWith("line", "line")},
				{"what a prestart task of exec wrote", rig.Job{
					Driver: driver, Shell: addToCache("/alloc"), Group: otherTask("before", "exec", "prestart", addToCache("/alloc"), ""),
				}, succeedsWith("line", "line")},
				{"a template with perms", rig.Job{
					Driver: driver, Shell: "cat /secrets/key", Task: "template {\ndestination = \"secrets/key\"\ndata = \"key\\n\"\nperms = \"0600\"\n}",
				}, succeedsWith("key")},
				{"an artifact's private file", rig.Job{
					Driver: driver, Shell: "cat /local/key", Task: "artifact {\nsource = " + rig.Quote(files.URL+"/keys.tar") + "\n}",
				}, succeedsWith("fetched")},
				{"logs disabled", rig.Job{Driver: driver, Shell: "echo out && echo err >&2", Task: "logs {\ndisabled = true\n}"},
					func(_ *testing.T, r run) { r.succeeds() }},
			})
		})
	}
}

func TestAVolumeOpensToEachJobButNotOneJobsSecretsToAnother(t *testing.T) {
	n := startNode(t, rig.NodeConfig{})
	volume, mount := n.dynamicVolume("shared", `mode = "0700"`), volumeMount("shared", "/v", "")
	n.submit(rig.Job{Group: volume, Task: mount, Shell: "echo model >/v/model; umask 077; echo token >/v/token; cat /v/token"}).outputIs("token\n")
	const look = "cat /v/model; cat /v/token 2>&1; touch /v/other 2>&1"
	n.submit(rig.Job{Group: volume, Task: volumeMount("shared", "/v", "read_only = true"), Shell: look + " | grep -o Read-only"}).
		outputIs("model\ncat: /v/token: Permission denied\nRead-only\n")
	n.submit(rig.Job{Group: volume, Task: mount, Shell: look}).outputIs("model\ncat: /v/token: Permission denied\n")
}

func TestDispatchesShareTheirParentsUserUnlessTheyHaveNoNetwork(t *testing.T) {
	n := startNode(t, rig.NodeConfig{})
	for config, same := range map[string]bool{"": true, noNetwork: false} {
		parent := n.submit(rig.Job{Job: "parameterized {}", Shell: "id -u", Config: config})
		var uids []string
		for range 2 {
			uids = append(uids, n.dispatch(parent, nil).prints("stdout", "\n"))
		}
		must.Eq(t, same, uids[0] == uids[1], must.Sprint(uids))
	}
}

func TestAVictimWithItsLogsDisabledIsRerun(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: lingering(longLinger)})
	victim := n.submit(rig.Job{Config: gpuBlock(""), Steps: n.victimSteps("use 5GiB"), Task: "logs {\ndisabled = true\n}"})
	n.burst().fails("GPU share exceeded")
	victim.event(retrying, "Attempt 2 of 4")
	victim.succeeds()
}

func TestATemplateThatChangesHarmsNoWaiterAndStaysReadable(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	set := func(value string) {
		_, _, err := n.Cluster.API.Variables().Create(&api.Variable{Path: "nomad/jobs/reloaded", Items: api.VariableItems{"key": value}}, nil)
		must.NoError(t, err)
	}
	set("first")
	open := n.closeCard()
	r := n.submit(rig.Job{Name: "reloaded", Exact: true, Config: gpuBlock(""), Shell: "cat /secrets/key; " + idle, Task: `template {
		destination = "secrets/key"
		perms       = "0600"
		data        = "{{ with nomadVar \"nomad/jobs/reloaded\" }}{{ .key }}{{ end }}\n"
		splay       = "0s"
		change_mode = "script"
		wait {
			min = "5s"
			max = "5s"
		}
		change_script {
			command       = "/bin/sh"
			args          = ["-c", "cat /secrets/key >/proc/$(pgrep -o -x sh)/fd/1"]
			timeout       = "2s"
			fail_on_error = true
		}
	}`})
	r.event("Waiting for GPU")
	set("second")
	r.event("Template successfully ran script")
	open()
	r.prints("stdout", "second\nready\n")
	set("third")
	r.prints("stdout", "third\n")
}

func TestADeviceTaskKeepsTheCapsThatItsJobSets(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard, DevicePlugin: true})
	n.submit(rig.Job{
		Steps: "env XLA_PYTHON_CLIENT_MEM_FRACTION", Resources: deviceBlock("gib", 4), Task: "env {\nXLA_PYTHON_CLIENT_MEM_FRACTION = 0.05\n}",
	}).outputIs("XLA_PYTHON_CLIENT_MEM_FRACTION=0.05\n")
}
