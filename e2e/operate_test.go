package e2e

import (
	"bufio"
	"encoding/json"
	"fmt"
	"image/png"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/version"
)

const (
	// The tests have a network namespace to themselves, and the agents take ports from 10000.
	operateMetrics = "127.0.0.1:9464"
	// It would clear the screen, set the window's title, and reverse what follows.
	hostileName = "evil\x1b[2J\x1b]0;owned\a\u202e"
	tamedName   = `evil\x1b[2J\x1b]0;owned\a\u202e/work`
)

// operatedNode has seen a stop and a rerun, and now has a holder, a waiter and a foreign process.
type operatedNode struct {
	node
	hog, victim, holder, waiter rig.Alloc
}

func startOperatedNode(t *testing.T) operatedNode {
	n := startNode(t, rig.NodeConfig{Cards: lingering(longLinger), DevicePlugin: true, Plugin: fmt.Sprintf("metrics_address = %q", operateMetrics)})
	b := operatedNode{node: n}
	// The victim outlives its rerun's event, which Nomad could otherwise drop.
	victim := n.share("", n.victimSteps("use 5GiB await "+n.signal("seen")))
	b.hog = n.burst().fails("GPU share exceeded")
	victim.event(retrying)
	n.awaitStatus(func(s control.Status) bool { return usedBy(s, victim.ID) == 5120 })
	n.raise("seen")
	b.victim = victim.succeeds()

	job, err := n.Parse(rig.Job{Name: "evil", Steps: "use 3GiB forever", Config: gpuBlock("")})
	must.NoError(t, err)
	job.ID, job.Name = new(hostileName), new(hostileName)
	must.NoError(t, n.Run(patient(t), job))
	n.awaitStatus(func(s control.Status) bool { return usedBy(s, hostileName) == 3072 })
	b.holder = run{n.Cluster.Follow(job), t}.alloc()

	n.foreign(0, "use 900MiB forever")
	waiter := n.share(`memory = "20GiB"`, "say ran")
	must.StrNotContains(t, waiter.event("Waiting for GPU", `evil\x1b`), "\x1b")
	b.waiter = waiter.alloc()
	n.awaitStatus(func(s control.Status) bool { return s.Cards[0].Used == 3072+900+8 && len(s.Cards[0].Foreign) == 1 })
	return b
}

func usedBy(s control.Status, job string) int {
	for _, h := range s.Cards[0].Holders {
		if h.Job == job && h.Used != nil {
			return int(*h.Used)
		}
	}
	return 0
}

func TestOperatorSeesABusyNode(t *testing.T) {
	b := startOperatedNode(t)
	for _, c := range []struct {
		name  string
		check func(operatedNode, *testing.T)
	}{
		{"reports are in the Files tab", operatedNode.checkReports},
		{"piped status is plain text", operatedNode.checkPipedStatus},
		{"status on a terminal has bars and repaints", operatedNode.checkTerminalStatus},
		{"status as JSON, once and watched", operatedNode.checkJSONStatus},
		{"metrics are served", operatedNode.checkMetrics},
		{"each verdict is one log line", operatedNode.checkVerdictLog},
		{"doctor examines a live driver", operatedNode.checkLiveDoctor},
		{"a user who is not root is told so", operatedNode.checkNoPermission},
		{"a stopped driver is named as such", operatedNode.checkNoDriver}, // last, as it stops the agent
	} {
		t.Run(c.name, func(t *testing.T) {
			b := b
			b.node = b.in(t)
			c.check(b, t)
		})
	}
}

func (n operatedNode) checkReports(t *testing.T) {
	type attempt struct {
		ExitCode *int `json:"exit_code"`
	}
	type verdict struct{ Kind control.VerdictKind }
	type summary struct {
		Peak     int `json:"peak_mib"`
		Attempts []attempt
		Verdicts []verdict
	}
	for alloc, want := range map[rig.Alloc]summary{
		n.hog:    {20480, []attempt{{new(137)}}, []verdict{{control.ShareExceeded}}},
		n.victim: {5120, []attempt{{new(1)}, {new(0)}}, []verdict{{control.Rerun}}},
		n.holder: {3072, []attempt{{nil}}, []verdict{}},
	} {
		var got summary
		eventually(t, func() error {
			text, err := alloc.File(patient(t), "gpu-reports/work.json")
			if err == nil {
				err = json.Unmarshal([]byte(text), &got)
			}
			return expect(err == nil && got.Peak == want.Peak, "%v: %s", err, text)
		})
		must.Eq(t, want, got)
		eventually(t, func() error {
			chart, err := alloc.File(patient(t), "gpu-reports/work.png")
			if err == nil {
				_, err = png.Decode(strings.NewReader(chart))
			}
			return err
		})
	}
}

// squeezed makes a table's rows comparable, whatever its columns' widths.
func squeezed(text string) string { return regexp.MustCompile(` +`).ReplaceAllString(text, " ") }

func (n operatedNode) checkPipedStatus(t *testing.T) {
	out, err := n.gpushare("status")
	must.NoError(t, err, must.Sprint(out))
	containsAll(t, squeezed(out),
		"Card 0 NVIDIA GeForce RTX 4090 pool default healthy", "used 3,980 of 24,564 MiB", "booked 5,984 of 23,936 MiB",
		"gpushare/gib: 0 of 23 in use", tamedName+" "+n.holder.ID[:8]+" 3,072 3,072 5,984 0% 1 ", "(foreign) workload", "(unowned) 8",
		"Queue: 1 waiting", "1. "+n.waiter.JobID+"/work", "20,480 MiB in pool default", "other tasks hold the memory",
		"share_exceeded "+n.hog.JobID+"/work", "GPU share exceeded: the task used 20,480 MiB", "rerun "+n.victim.JobID+"/work")
	must.False(t, strings.ContainsAny(out, "\x1b\a\u202e█░"))
}

// cli prepares the command line, for the checks that need more than its output.
func (n operatedNode) cli(args ...string) *exec.Cmd {
	cmd := exec.CommandContext(patient(n.t), filepath.Join(n.Cluster.PluginDir, "gpushare"), append(args, "-state-dir", n.StateDir)...)
	cmd.Env = []string{"TERM=xterm"}
	return cmd
}

func (n operatedNode) checkTerminalStatus(t *testing.T) {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	must.NoError(t, err)
	defer func() { _ = master.Close() }()
	must.NoError(t, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(master.Fd()), unix.TIOCGPTN)
	must.NoError(t, err)
	must.NoError(t, unix.IoctlSetWinsize(int(master.Fd()), unix.TIOCSWINSZ, &unix.Winsize{Row: 50, Col: 120}))
	terminal, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	must.NoError(t, err)

	watch := n.cli("status", "-watch")
	watch.Stdout = terminal
	must.NoError(t, watch.Start())
	defer func() { _, _ = watch.Process.Kill(), watch.Wait() }()
	must.NoError(t, terminal.Close())

	const home = "\x1b[H"
	var shown string
	for lines := bufio.NewScanner(master); strings.Count(shown, home) < 2; shown += lines.Text() + "\n" {
		must.True(t, lines.Scan(), must.Sprint(shown))
	}
	// The bars are the card's use, its bookings, and the holder's use of its share.
	containsAll(t, shown, "████"+strings.Repeat("░", 20), "██████"+strings.Repeat("░", 18), "m███░░░\x1b", tamedName)
	must.StrNotContains(t, shown, "\x1b[2J")
	must.False(t, strings.ContainsAny(shown, "\a\u202e"))
}

func (n operatedNode) checkJSONStatus(t *testing.T) {
	out, err := n.gpushare("status", "-json")
	must.NoError(t, err, must.Sprint(out))
	must.False(t, strings.ContainsAny(out, "\x1b\a\u202e"))
	var s control.Status
	must.NoError(t, json.Unmarshal([]byte(out), &s))
	must.Eq(t, 3072, usedBy(s, hostileName))
	must.Eq(t, n.waiter.ID, s.Queue[0].Alloc)

	watch := n.cli("status", "-json", "-watch")
	pipe, err := watch.StdoutPipe()
	must.NoError(t, err)
	must.NoError(t, watch.Start())
	lines := bufio.NewScanner(pipe)
	for range 2 {
		last := s.Time
		must.True(t, lines.Scan())
		must.NoError(t, json.Unmarshal(lines.Bytes(), &s))
		must.True(t, s.Time.After(last))
	}
	// As under `| head`, it ends when its reader has gone.
	must.NoError(t, pipe.Close())
	must.ErrorContains(t, watch.Wait(), "broken pipe")
}

func scrape(t *testing.T, address string) string {
	t.Helper()
	reply, err := http.Get("http://" + address + "/metrics")
	must.NoError(t, err)
	defer func() { _ = reply.Body.Close() }()
	page, err := io.ReadAll(reply.Body)
	must.NoError(t, err)
	return string(page)
}

func (n operatedNode) checkMetrics(t *testing.T) {
	page := []byte(scrape(t, operateMetrics))
	const mib = 1 << 20
	for series, want := range map[string]float64{
		`card_healthy\{`: 1, `card_used_bytes\{`: 3980 * mib, `card_booked_bytes\{`: 5984 * mib, `card_foreign_bytes\{`: 900 * mib,
		`card_utilization_ratio\{`: 0.5, `task_used_bytes\{alloc_id="` + n.holder.ID: 3072 * mib, `task_share_bytes\{`: 5984 * mib,
		`queue_length\{pool="default"`: 1, `wait_duration_seconds_count`: 4, `stop_latency_seconds_count`: 1,
		`verdicts_total\{kind="share_exceeded"`: 1, `verdicts_total\{kind="rerun"`: 1, `verdicts_total\{kind="fault"`: 0,
	} {
		must.RegexMatch(t, regexp.MustCompile(`(?m)^gpushare_`+series+`.* `+regexp.QuoteMeta(fmt.Sprint(want))+`$`), string(page))
	}
	for _, series := range []string{"queue_oldest_wait_seconds", "sample_duration_seconds_sum"} {
		must.RegexMatch(t, regexp.MustCompile(`(?m)^gpushare_`+series+`\{.*\} [\d.]*[1-9]`), string(page))
	}
}

func (n operatedNode) checkVerdictLog(t *testing.T) {
	log, err := os.ReadFile(n.LogPath())
	must.NoError(t, err)
	lines := slices.DeleteFunc(strings.Split(string(log), "\n"), func(line string) bool { return !strings.Contains(line, ": verdict:") })
	must.Len(t, 2, lines)
	for kind, alloc := range map[string]rig.Alloc{"share_exceeded": n.hog, "rerun": n.victim} {
		i := slices.IndexFunc(lines, func(line string) bool { return strings.Contains(line, " kind="+kind+" ") })
		must.NonNegative(t, i, must.Sprint(kind))
		containsAll(t, lines[i], "[INFO]", alloc.ID, alloc.JobID, n.Sim.Card(0).UUID, "share_mib=5984", "20,480 MiB")
	}
}

func (n operatedNode) checkLiveDoctor(t *testing.T) {
	out, err := n.gpushare("doctor", "-config", n.ConfigPath())
	must.NoError(t, err, must.Sprint(out))
	containsAll(t, squeezed(out), "ok root", "ok cgroups", "ok driver version "+version.Number, "ok agent config", "ok plugins", "ok NVML", "ok device nodes",
		"warn hard limit", "warn reserved_memory card 0 has 908 MiB in use outside tasks", `reserved_memory = "1024MiB"`, "No check failed")

	uvm := filepath.Join(n.Sim.DevRoot(), "nvidia-uvm")
	must.NoError(t, os.Rename(uvm, uvm+".away"))
	out, err = n.gpushare("doctor")
	must.NoError(t, os.Rename(uvm+".away", uvm))
	must.EqError(t, err, "exit status 1")
	containsAll(t, squeezed(out), "FAIL device nodes", "lacks nvidia-uvm", "nvidia-modprobe")
}

func (n operatedNode) checkNoPermission(t *testing.T) {
	// The checkout may be closed to other users.
	program := filepath.Join(n.Dir, "gpushare")
	must.NoError(t, exec.Command("install", "-m", "755", n.cli().Path, program).Run())
	for _, command := range []string{"status", "doctor"} {
		cmd := n.cli(command)
		cmd.Path, cmd.SysProcAttr = program, &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		out, err := cmd.CombinedOutput()
		must.EqError(t, err, "exit status 1")
		containsAll(t, string(out), "permission denied in "+n.StateDir, "sudo")
		must.StrNotContains(t, string(out), "no driver is running")
	}
}

func (n operatedNode) checkNoDriver(t *testing.T) {
	must.NoError(t, n.Stop(syscall.SIGTERM))
	eventually(t, func() error {
		out, err := n.gpushare("status")
		return expect(err != nil && strings.Contains(out, "no driver is running with state_dir "+n.StateDir), "%v: %s", err, out)
	})
	out, err := n.gpushare("doctor", "-config", n.ConfigPath())
	must.NoError(t, err, must.Sprint(out))
	containsAll(t, squeezed(out), "warn driver no driver is running", "ok agent config", "ok plugins", "ok NVML", "ok device nodes",
		"card 0 has 3,980 MiB in use", "some may be tasks'")
	must.StrNotContains(t, out, "set reserved_memory")
}
