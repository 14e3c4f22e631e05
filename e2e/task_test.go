package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/testbed/rig"
)

func TestTaskRunsAsUnderExec(t *testing.T) {
	n := startNode(t, rig.NodeConfig{
		Plugin: `allowed_users = ["daemon", "no-such-account"]`,
		Prepare: func(n *rig.Node, config *rig.NodeConfig) error {
			openFolder(t, filepath.Join(n.Dir, "volume"), "given")
			config.Client = hostVolume("data", filepath.Join(n.Dir, "volume")) + plainDownloads
			return addCNINetwork(t)(n, config)
		},
	})
	n.runCases(n.programCases())
	n.runCases(n.surroundingCases())
	n.runCases(n.signalCases())
	t.Run("no process outlives its task", func(t *testing.T) {
		for _, program := range []string{"sleep", "sh", "gpushare-reaper"} {
			left, err := n.Find(program)
			must.NoError(t, err)
			must.SliceEmpty(t, left, must.Sprint(program))
		}
	})
}

// Not parallel: on cgroup v2 a machine's agents share one cgroup for reserved
// cores, and while one has a task in it the others can start nothing.
func TestCoresAndStats(t *testing.T) {
	n := anotherNode(t, rig.NodeConfig{})
	n.runCases([]jobCase{
		{"cores", rig.Job{Shell: `nproc; [ $(grep Cpus_allowed_list /proc/self/status | cut -f2) = $NOMAD_CPU_CORES ]`, Resources: "cores = 1"}, succeedsWith("1")},
		{"CPU and RAM stats", rig.Job{Shell: "x=$(head -c 8M /dev/zero | tr '\\0' x); echo ready; while :; do :; done"}, func(t *testing.T, r run) {
			a := r.whenRunning()
			eventually(t, func() error {
				stats, err := n.Cluster.API.Allocations().Stats(a, nil)
				if err != nil {
					return err
				}
				cpu, ram := stats.ResourceUsage.CpuStats, stats.ResourceUsage.MemoryStats
				return expect(cpu.Percent > 0 && cpu.TotalTicks > 0 && ram.RSS >= 8<<20 && ram.Usage >= ram.RSS, "the stats are %+v and %+v", cpu, ram)
			})
			r.stop()
			r.await(rig.Ended)
		}},
	})
}

func exitsWith(want int, message ...string) func(*testing.T, run) {
	return func(t *testing.T, r run) {
		code, _ := r.fails(message...).Exit()
		must.Eq(t, want, code)
	}
}

func (n node) programCases() []jobCase {
	files := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "#!/bin/sh\necho fetched\n") }))
	n.t.Cleanup(files.Close)
	daemon, err := user.Lookup("daemon")
	must.NoError(n.t, err)
	return []jobCase{
		{"exit code and both logs", rig.Job{Shell: "echo out; echo err >/dev/stderr; exit 42"}, func(t *testing.T, r run) {
			exitsWith(42)(t, r)
			must.Eq(t, "out\n", r.output("stdout"))
			must.Eq(t, "err\n", r.output("stderr"))
		}},
		{"environment and work_dir", rig.Job{
			Shell:  `pwd; echo "$GREETING" $NOMAD_ALLOC_DIR $NOMAD_TASK_DIR $NOMAD_SECRETS_DIR; touch ~/a /tmp/a /alloc/data/a /local/a /secrets/a /a`,
			Config: `work_dir = "${NOMAD_TASK_DIR}"`, Task: "env {\nGREETING = \"two  words\"\n}",
		}, succeedsWith("/local", "two  words /alloc /local /secrets")},
		{"missing command", rig.Job{Config: `command = "no-such-program"`}, exitsWith(127, "Could not start", "no-such-program")},
		{"command that is not a program", rig.Job{Config: `command = "/etc/passwd"`}, exitsWith(126, `Could not start: "/etc/passwd"`, "permission denied")},
		{"script with a missing interpreter", rig.Job{Config: `command = "run"`, Task: templateBlock("local/run", "#!/no/such/shell\n")},
			func(t *testing.T, r run) {
				r.fails()
				must.StrContains(t, r.output("stderr"), "/local/run: no such file")
			}},
		{"a child in its own session", rig.Job{Shell: "setsid sleep 1000 & echo left"}, succeedsWith("left")},
		{"templates", rig.Job{
			Config: `command = "run.sh"`,
			Task: templateBlock("local/run.sh", "#!/bin/sh\ncat top.txt /secrets/key; echo $FROM_FILE") + templateBlock("top.txt", "{{ env \"NOMAD_TASK_NAME\" }}\n") +
				templateBlock("secrets/key", "key\n") + "template {\ndestination = \"secrets/env\"\ndata = \"FROM_FILE=yes\"\nenv = true\n}",
		}, succeedsWith("work", "key", "yes")},
		{"artifacts", rig.Job{Config: `command = "local/tool"`, Task: "artifact {\nsource = " + rig.Quote(files.URL+"/tool") + "\n}"}, succeedsWith("fetched")},

		{"the job's own user by default", rig.Job{Shell: `[ $(id -u) -ge 80000 ] && [ $(id -un) = $USER ] && [ $USER = nomad-$(id -G) ] && echo $HOME`},
			succeedsWith("/home/task")},
		{"an allowed user", rig.Job{Shell: "id -un; id -u", Task: `user = "daemon"`}, succeedsWith("daemon", daemon.Uid)},
		{"root is not allowed", rig.Job{Shell: "true", Task: `user = "root"`}, failsWith(`user = "root"`, "allowed_users", "daemon")},
		{"an unknown user", rig.Job{Shell: "true", Task: `user = "no-such-account"`}, failsWith("no-such-account", "has no account")},
	}
}

func (n node) surroundingCases() []jobCase {
	const (
		network = "readlink /proc/self/ns/net"
		shm     = "df -m --output=size /dev/shm | tail -n 1 | tr -d ' '"
	)
	hosts, err := os.Readlink("/proc/self/ns/net")
	must.NoError(n.t, err)
	return []jobCase{
		{"volumes", rig.Job{
			Group: groupVolume("data"), Task: volumeMount("data", "/data", "") + volumeMount("data", "/local/view", "read_only = true"),
			Shell: "touch /data/made; ls /local/view; touch /local/view/other 2>&1 | grep -o Read-only",
		}, func(t *testing.T, r run) {
			succeedsWith("given", "made", "Read-only")(t, r)
			must.FileExists(t, filepath.Join(n.Dir, "volume", "made"))
		}},
		{"shm is half the RAM", rig.Job{Shell: shm, RAM: 300}, succeedsWith("150")},
		{"shm_size", rig.Job{Shell: shm, Config: `shm_size = "1g"`}, succeedsWith("1024")},
		{"the host's network by default", rig.Job{Shell: network}, succeedsWith(hosts)},
		{"network none", rig.Job{
			Config: `network = "none"`, Shell: fmt.Sprintf(`[ $(%s) != '%s' ] && cat /sys/class/net/lo/flags`, network, hosts),
		}, succeedsWith("0x9")}, // up, and loopback
		{"the group's network and DNS", rig.Job{
			Group: "network {\nmode = \"cni/test\"\ndns {\nservers = [\"192.0.2.1\"]\nsearches = [\"a.test\", \"b.test\"]\noptions = [\"ndots:2\"]\n}\n}",
			Shell: "stat -Lc %i /proc/self/ns/net; grep -E '^(nameserver|search|options)' /etc/resolv.conf; " + idle,
		}, func(t *testing.T, r run) {
			group := inodeOf(t, "/var/run/netns/"+r.whenRunning().ID)
			must.Eq(t, fmt.Sprintf("%d\nnameserver 192.0.2.1\nsearch a.test b.test\noptions ndots:2\nready\n", group), r.prints("stdout", "ready"))
			r.stop()
			r.await(rig.Ended)
		}},
	}
}

func (n node) signalCases() []jobCase {
	stopped := func(code int, lines ...string) func(*testing.T, run) {
		return func(t *testing.T, r run) {
			r.whenRunning()
			r.stop()
			got, _ := r.await(rig.Ended).Exit()
			must.Eq(t, code, got)
			must.Eq(t, strings.Join(append([]string{"ready"}, lines...), "\n")+"\n", r.output("stdout"))
		}
	}
	const patience = "kill_timeout = \"30s\"\n"
	return []jobCase{
		{"stop sends SIGINT", rig.Job{Shell: "echo ready; exec sleep 1000", Task: patience}, stopped(130)},
		{"kill_signal", rig.Job{Shell: "trap 'echo saved; exit 3' USR1; " + idle, Task: patience + `kill_signal = "SIGUSR1"`}, stopped(3, "saved")},
		{"kill_timeout", rig.Job{Shell: "trap '' INT; " + idle, Task: `kill_timeout = "200ms"`}, stopped(137)},
		{"alloc signal", rig.Job{Shell: "trap 'echo reloaded' HUP; trap 'exit 7' USR2; " + idle}, func(t *testing.T, r run) {
			signal := func(name string) error {
				return n.Cluster.API.Allocations().Signal(r.whenRunning(), nil, rig.TaskName, name)
			}
			must.ErrorContains(t, signal("SIGNOPE"), "not a signal")
			must.NoError(t, signal("SIGHUP"))
			r.prints("stdout", "reloaded")
			must.NoError(t, signal("SIGUSR2"))
			exitsWith(7)(t, r)
		}},
		{"alloc restart", rig.Job{Shell: "[ -O ~/mark ] && echo again && exit; touch ~/mark; " + idle}, func(t *testing.T, r run) {
			must.NoError(t, n.Cluster.API.Allocations().Restart(r.whenRunning(), rig.TaskName, nil))
			succeedsWith("ready", "again")(t, r)
		}},
	}
}

func TestTaskNeedsANamespaceWhereTheHostsNetworkIsClosed(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Plugin: "allow_host_network = false", Prepare: addCNINetwork(t)})
	n.runCases([]jobCase{
		{"host", rig.Job{Shell: "echo ran"}, failsWith("off the host's network", `network = "none"`)},
		{"none", rig.Job{Shell: "echo ran", Config: `network = "none"`}, succeedsWith("ran")},
		{"the group's", rig.Job{Shell: "echo ran", Group: ownNetwork}, succeedsWith("ran")},
	})
	t.Run("an agent that is not root says so", func(t *testing.T) {
		driver := n.in(t).unprivilegedTwin()
		must.False(t, driver.Detected)
		must.StrContains(t, driver.HealthDescription, "needs root")
	})
}

// unprivilegedTwin runs a second agent with the node's config, as nobody, and returns its view of the driver.
func (n node) unprivilegedTwin() (driver *api.DriverInfo) {
	t, dir, name := n.t, filepath.Join(n.Dir, "twin"), n.Name+"-twin"
	plugins := filepath.Join(dir, "plugins")
	openFolder(t, dir, "nomad")
	openFolder(t, plugins, "nomad-driver-gpushare")
	// The checkout may be closed to other users.
	for target, source := range map[string]string{
		filepath.Join(dir, "nomad"): n.Cluster.Nomad, filepath.Join(plugins, "nomad-driver-gpushare"): filepath.Join(n.Cluster.PluginDir, "nomad-driver-gpushare"),
	} {
		must.NoError(t, unix.Mount(source, target, "", unix.MS_BIND, ""))
		t.Cleanup(func() { must.NoError(t, unix.Unmount(target, unix.MNT_DETACH)) })
	}
	// The tests have a network of their own, in which no other agent takes a port this low.
	config := fmt.Sprintf("name = %q\ndatacenter = %[1]q\ndata_dir = %q\nplugin_dir = %q\nports {\nhttp = 4646\n}\n", name, dir+"/data", plugins)
	must.NoError(t, os.WriteFile(dir+"/twin.hcl", []byte(config), 0o644))
	log, err := os.Create(dir + "/log")
	must.NoError(t, err)
	agent := exec.Command(dir+"/nomad", "agent", "-config", n.ConfigPath(), "-config", dir+"/twin.hcl")
	agent.Dir, agent.Env, agent.Stdout, agent.Stderr = dir, []string{"TMPDIR=" + os.TempDir(), "PATH=/usr/bin:/bin"}, log, log
	agent.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	must.NoError(t, agent.Start())
	t.Cleanup(func() { _, _, _ = agent.Process.Signal(syscall.SIGTERM), agent.Wait(), log.Close() })

	eventually(t, func() error {
		nodes, _, err := n.Cluster.API.Nodes().List(&api.QueryOptions{Filter: fmt.Sprintf("Name == %q", name)})
		if err == nil && len(nodes) == 1 {
			driver = nodes[0].Drivers["gpushare"]
		}
		said, _ := os.ReadFile(log.Name())
		return expect(driver != nil, "no fingerprint (%v); the agent's log ends:\n%s", err, said[max(0, len(said)-2000):])
	})
	return driver
}

func inodeOf(t *testing.T, path string) uint64 {
	var stat unix.Stat_t
	must.NoError(t, unix.Stat(path, &stat))
	return stat.Ino
}
