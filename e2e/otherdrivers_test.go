package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/imagetest"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

const guestMetrics = "127.0.0.1:9465"

// mixedNode also runs Nomad's docker, exec and raw_exec drivers.
type mixedNode struct {
	node
	image string
}

func startMixedNode(t *testing.T, cards []simcard.Spec, plugin string) mixedNode {
	t.Helper()
	n := startNode(t, withDocker(t, rig.NodeConfig{
		Cards: cards, Plugin: plugin, DevicePlugin: true, DeviceConfig: "framework_caps = true", Drivers: []string{"exec", "raw_exec"},
		Prepare: func(n *rig.Node, c *rig.NodeConfig) error {
			// The workload needs no library, and Nomad's default chroot is a copy of /usr.
			c.Client = fmt.Sprintf("host_volume \"card\" { path = %q }\nchroot_env { \"/etc/passwd\" = \"/etc/passwd\" }", n.Sim.Dir())
			return nil
		},
	}))
	image := scriptImage(t, "", imagetest.Layer{imagetest.HostFile(t, "bin/env", "/usr/bin/env")})
	image.Config.Entrypoint, image.Config.Cmd = nil, nil
	return mixedNode{n, imagetest.NewRegistry(t).Push(t, "guest:1", image).Ref}
}

func (n mixedNode) in(t *testing.T) mixedNode { return mixedNode{n.node.in(t), n.image} }

// guestJob reserves so many GiB under another driver. It reaches the simulated
// card through a volume, which a reservation with mounts would take away.
func (n mixedNode) guestJob(driver string, gib int, steps string) rig.Job {
	j := rig.Job{Name: driver, Driver: driver, Resources: deviceBlock("gib", gib), Steps: "-card 0 " + steps}
	if driver != "raw_exec" {
		j.Group = "volume \"card\" {\ntype = \"host\"\nsource = \"card\"\n}"
		j.Task = fmt.Sprintf("volume_mount {\nvolume = \"card\"\ndestination = %q\n}\n", n.Sim.Dir())
	}
	if driver == "docker" {
		j.Config = imageKey(n.image)
	}
	return j
}

func (n mixedNode) guest(driver string, gib int, steps string) run {
	n.t.Helper()
	return n.submit(n.guestJob(driver, gib, steps))
}

func envTemplate(lines string) string {
	return fmt.Sprintf("template {\ndata = %q\ndestination = \"local/env\"\nenv = true\n}", lines)
}

// awaitHolder waits until the job's task is booked, and is seen to use this much.
func (n node) awaitHolder(r run, used size.MiB) (holder control.Holder) {
	n.t.Helper()
	alloc := r.alloc().ID
	n.awaitStatus(func(s control.Status) bool {
		for _, holder = range s.Cards[0].Holders {
			if holder.Alloc == alloc && (used == 0 || holder.Used != nil && *holder.Used == used) {
				return true
			}
		}
		return false
	})
	return holder
}

// hasReport waits for these parts in the task's report.
func (r run) hasReport(parts ...string) {
	r.t.Helper()
	var text string
	eventually(r.t, func() (err error) {
		if text, err = r.alloc().File(patient(r.t), "gpu-reports/work.json"); err != nil {
			return err
		}
		return expect(strings.Contains(text, parts[0]), "the report is %s", text)
	})
	containsAll(r.t, text, parts...)
}

func (r run) isKilledForItsExcess(used, share string) {
	r.t.Helper()
	code, _ := r.fails().Exit()
	must.Eq(r.t, 137, code)
	r.hasReport("GPU share exceeded: the task used "+used, "its share is "+share, "booked for others", `"exit_code": 137`)
}

func TestOtherDriversAreHeldToTheirShares(t *testing.T) {
	n := startMixedNode(t, lingering(longLinger), fmt.Sprintf("metrics_address = %q", guestMetrics))
	for _, driver := range []string{"docker", "exec", "raw_exec"} {
		t.Run(driver, func(t *testing.T) {
			n := n.in(t)
			n.awaitEmptyCard(0)
			at := func(name string) string { return n.signal(driver + name) }
			hog := n.guest(driver, 4, fmt.Sprintf("await %s use 19800MiB touch %s forever", at("ready"), at("burst")))
			holder := n.awaitHolder(hog, 0)
			must.Eq(t, control.Task{Namespace: "default", Job: hog.ID, Name: rig.TaskName, Alloc: hog.alloc().ID}, holder.Task)
			must.Eq(t, driver, holder.Driver)
			must.Eq(t, 4096, holder.Share)
			must.Eq(t, 4, n.awaitLoad(1, 0).Cards[0].DevicesInUse)
			table := n.gpushareSays("status")
			containsAll(t, table, "("+driver+") "+hog.ID, holder.Alloc[:8])
			must.RegexMatch(t, regexp.MustCompile(`gpushare_task_share_bytes\{alloc_id="`+holder.Alloc+`".*task="work".*\} 4.294967296e\+09`), scrape(t, guestMetrics))

			victim := n.share("", fmt.Sprintf("use 1GiB touch %s await %s use 5GiB", at("ready"), at("burst")))
			hog.isKilledForItsExcess("19,800 MiB", "4,096 MiB")
			victim.event(retrying, hog.ID, "19,800 MiB", "a share of 4,096 MiB")
			victim.succeeds()
			verdicts := n.awaitLoad(0, 0).Verdicts
			must.SliceContainsFunc(t, verdicts, holder.Task, func(v control.Verdict, task control.Task) bool {
				return v.Task == task && v.Kind == control.ShareExceeded
			})
			containsAll(t, pluginLog(n.Node), "kind=share_exceeded", "task_driver="+driver)
		})
	}
	must.StrContains(t, scrape(t, guestMetrics), `gpushare_verdicts_total{kind="share_exceeded"} 3`)
}

func TestOtherDriversTaskThatFindsTheCardFullIsNamed(t *testing.T) {
	n := startMixedNode(t, oneCard, "")
	victim := n.share(`memory = "16GiB"`, n.victimSteps("use 15GiB"))
	n.awaitSignal("ready")
	// Nomad does not know of gpu blocks.
	guest := n.guest("docker", 12, "await "+n.signal("booked")+" use 12GiB await "+n.signal("done"))
	n.awaitHolder(guest, 0)
	n.raise("booked")
	n.awaitHolder(guest, 12*size.GiB)
	n.raise("burst")
	victim.event(retrying, guest.ID, "no room for it", "12,288 MiB")
	n.raise("done")
	guest.succeeds()
	victim.succeeds()
}

func TestOtherDriversTaskHasAShareOfEachCard(t *testing.T) {
	n := startMixedNode(t, twoCards, "")
	j := n.guestJob("docker", 0, "use 3GiB forever")
	j.Resources = ""
	for _, block := range []struct{ card, gib int }{{0, 2}, {0, 1}, {1, 5}} {
		j.Resources += fmt.Sprintf("device \"gpushare/gib/%s\" { count = %d }\n", n.Sim.Card(block.card).UUID, block.gib)
	}
	must.Eq(t, 3072, n.awaitHolder(n.submit(j), 3*size.GiB).Share)
	must.Eq(t, 5120, n.awaitLoad(2, 0).Cards[1].Booked)
}

func TestOtherDriversTaskMayUseWhatNobodyHasBooked(t *testing.T) {
	n := startMixedNode(t, oneCard, `watchdog { grace = "100ms" }`)
	hog := n.guest("docker", 2, "use 13GiB forever")
	n.awaitHolder(hog, 13*size.GiB)
	// Our own is stopped after the grace, so by then the guest has outlasted it.
	n.share(`memory = "1GiB"`, "use 2GiB forever").fails("GPU share exceeded")
	waiter := n.submit(rig.Job{Steps: "use 6GiB", Config: gpuBlock(`memory = "12GiB"`)})
	waiter.event("Waiting for GPU", hog.ID, "uses 11,264 MiB of card 0 beyond its share")
	must.Eq(t, api.AllocClientStatusRunning, hog.alloc().ClientStatus)

	// Another guest cannot be made to wait, so its booking is what the hog has taken.
	honest := n.guest("docker", 11, "await "+n.signal("free")+" use 11GiB")
	hog.isKilledForItsExcess("13,312 MiB", "2,048 MiB")
	waiter.succeeds()
	n.raise("free")
	honest.succeeds()
	honest.hasReport(`"exit_code": -1`, `"share_mib": 11264`)
	n.awaitLoad(0, 0)
}

func TestOtherDriversAreOnlyReportedIfTheOperatorSaysSo(t *testing.T) {
	n := startMixedNode(t, oneCard, `watchdog { other_drivers = "report" }`)
	neighbour := n.share("", "use 1GiB await "+n.signal("grow")+" use 7GiB forever")
	n.awaitHolder(neighbour, size.GiB)
	hog := n.guest("docker", 4, "use 19800MiB await "+n.signal("done"))
	hog.hasReport("GPU share exceeded", "only reports", `"kind": "reported"`)
	n.raise("done")
	hog.succeeds()

	n.awaitStatus(func(s control.Status) bool { return s.Cards[0].Used < 2000 })
	n.raise("grow")
	neighbour.fails("GPU share exceeded")
}

func TestOtherDriversJobsCannotForgeAShare(t *testing.T) {
	n := startMixedNode(t, oneCard, "")
	script := func(gib int, script, task string) run {
		j := n.guestJob("docker", gib, "")
		j.Steps, j.Shell, j.Task = "", script, j.Task+task
		if gib == 0 {
			j.Resources, j.Config = "", j.Config+`runtime = "nvidia"`
		}
		return n.submit(j)
	}
	workload := n.Sim.Workload() + " -card 0 "
	// variable is the one that carries the task's reservation.
	variable := func(r run) (name, value string) {
		env, err := r.alloc().File(patient(t), "alloc/env")
		must.NoError(t, err)
		_, rest, found := strings.Cut(env, "GPUSHARE_DEVICE_")
		must.True(t, found)
		name, rest, _ = strings.Cut(rest, "=")
		value, _, _ = strings.Cut(rest, "\n")
		return "GPUSHARE_DEVICE_" + name, value
	}
	ended := script(8, "/bin/env >/alloc/env", "")
	ended.succeeds()
	owner := script(6, "/bin/env >/alloc/env; exec "+workload+"use 1GiB forever", "")
	n.awaitHolder(owner, size.GiB)
	forged := fmt.Sprintf("GPUSHARE_MEMORY_MIB=20000\nNOMAD_ALLOC_ID=%s\nNOMAD_TASK_NAME=other\n", owner.alloc().ID)
	for _, r := range []run{ended, owner} {
		name, value := variable(r)
		forged += name + "='" + value + "'\n"
	}
	template := envTemplate(forged)

	t.Run("with no reservation it is foreign, and is left alone", func(t *testing.T) {
		n := n.in(t)
		thief := script(0, "exec "+workload+"use 19800MiB await "+n.signal("done"), template)
		n.awaitForeign(19800)
		n.awaitLoad(1, 0)
		n.awaitHolder(owner, size.GiB)
		n.raise("done")
		thief.succeeds()
		n.awaitStatus(func(s control.Status) bool { return s.Cards[0].Used < 2000 })
	})
	t.Run("nor does it get that of its prestart task", func(t *testing.T) {
		n := n.in(t)
		j := n.guestJob("raw_exec", 0, "")
		j.Steps, j.Resources = "", ""
		j.Shell = ". $NOMAD_ALLOC_DIR/env; exec " + workload + "use 13GiB await " + n.signal("seen")
		// It ends too soon to be seen with its reservation.
		j.Group = fmt.Sprintf(`task "prepare" {
			driver = "raw_exec"
			lifecycle { hook = "prestart" }
			config {
				command = "/bin/sh"
				args = ["-c", "export -p | grep GPUSHARE_DEVICE_ >$NOMAD_ALLOC_DIR/env"]
			}
			resources {
				memory = 32
				%s
			}
		}`, deviceBlock("gib", 1))
		heir := n.submit(j)
		n.awaitForeign(13 * size.GiB)
		n.awaitLoad(1, 0)
		n.raise("seen")
		heir.succeeds()
		n.awaitStatus(func(s control.Status) bool { return s.Cards[0].Used < 2000 })
	})
	t.Run("with one it has just that, even if it clears its environment", func(t *testing.T) {
		thief := script(2, "exec /bin/env -i "+workload+"use 19800MiB forever", template)
		thief.isKilledForItsExcess("19,800 MiB", "2,048 MiB")
		must.Eq(t, 6144, n.in(t).awaitHolder(owner, size.GiB).Share)
	})
}

func TestOtherDriversTasksOutliveTheDriver(t *testing.T) {
	n := startMixedNode(t, oneCard, "")
	honest := n.guest("exec", 8, "use 1GiB forever")
	hog := n.guest("docker", 4, "use 2GiB await "+n.signal("gorge")+" use 19800MiB forever")
	before := n.awaitHolder(honest, size.GiB)
	n.awaitHolder(hog, 2*size.GiB)

	// With the agent stopped, the guard acts, and the next driver tells of it.
	n.awaitProcesses(sandbox.GuardName, 1)
	must.NoError(t, n.Stop(syscall.SIGTERM))
	n.awaitProcesses(driverProgram, 0)
	n.raise("gorge")
	report := filepath.Join(n.AllocDir(hog.alloc().ID), "gpu-reports", "work.json")
	eventually(t, func() error {
		text, _ := os.ReadFile(report)
		return expect(strings.Contains(string(text), `"exit_code": 137`), "the report is %s", text)
	})
	must.NoError(t, n.Start(patient(t)))
	s := n.awaitStatus(func(s control.Status) bool { return len(s.Verdicts) > 0 && len(s.Cards[0].Holders) == 1 })
	must.Len(t, 1, s.Verdicts)
	must.Eq(t, hog.alloc().ID, s.Verdicts[0].Alloc)
	must.Eq(t, before.Since.UnixNano(), n.awaitHolder(honest, size.GiB).Since.UnixNano())
	hog.isKilledForItsExcess("19,800 MiB", "4,096 MiB")

	// Nomad does not reserve again for a restart, and exec keeps its cgroup.
	eventually(t, func() error { return n.nomad("alloc", "restart", before.Alloc).Run() })
	n.awaitStatus(func(s control.Status) bool { return len(s.Cards[0].Holders) == 1 && s.Cards[0].Holders[0].Attempt == 2 })

	honest.stop()
	n.awaitLoad(0, 0)
	n.awaitProcesses(sandbox.GuardName, 0)
	must.NoError(t, n.Purge(patient(t)))
	eventually(t, func() error {
		reservations, _ := filepath.Glob(n.StateDir + "/reservations/*")
		records, _ := filepath.Glob(n.StateDir + "/guests/*")
		return expect(len(reservations)+len(records) == 0, "state_dir still has %q and %q", reservations, records)
	})
}

func TestOtherDriversGetTheFrameworksVariables(t *testing.T) {
	n := startMixedNode(t, oneCard, "")
	const steps = "env XLA_PYTHON_CLIENT_MEM_FRACTION env CUPY_GPU_MEMORY_LIMIT env PYTHONPATH"
	// 4,096 MiB less the allowance of 768 is 3,328, of 24,192.
	j := n.guestJob("docker", 4, steps+" say ${GPUSHARE_FRAMEWORK_FRACTION} forever")
	j.Task += `env { PYTHONPATH = "/own" }`
	// It stays, as Nomad can lose the output of a container that ends at once.
	guest := n.submit(j)
	guest.prints("stdout", "XLA_PYTHON_CLIENT_MEM_FRACTION=0.137566\nCUPY_GPU_MEMORY_LIMIT=3489660928\nPYTHONPATH=/own\n0.137566\n")
	n.submit(rig.Job{Steps: "env XLA_PYTHON_CLIENT_MEM_FRACTION", Resources: deviceBlock("gib", 4), Task: envTemplate("XLA_PYTHON_CLIENT_MEM_FRACTION=0.05")}).
		outputIs("XLA_PYTHON_CLIENT_MEM_FRACTION=0.05\n")

	// Our own tasks decide for themselves, and are booked once.
	own := n.submit(rig.Job{Steps: steps + " forever", Resources: deviceBlock("gib", 4), Config: gpuBlock("framework_caps = false")})
	must.Eq(t, "XLA_PYTHON_CLIENT_MEM_FRACTION is unset\nCUPY_GPU_MEMORY_LIMIT is unset\nPYTHONPATH is unset\n", own.prints("stdout", "PYTHONPATH"))
	n.awaitHolder(guest, 0)
	must.Eq(t, 8192, n.awaitLoad(2, 0).Cards[0].Booked)
}
