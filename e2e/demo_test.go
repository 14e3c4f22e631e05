package e2e

import (
	"bufio"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

// demo is a running `make demo`, with a temporary folder of its own.
type demo struct {
	t       *testing.T
	cmd     *exec.Cmd
	tmp     string
	lines   *bufio.Scanner
	printed strings.Builder
}

func startDemo(t *testing.T, args ...string) *demo {
	testenv.Root(t)
	program := filepath.Join(os.Getenv("GPUSHARE_PLUGIN_DIR"), "programs", "demo")
	if _, err := os.Stat(program); err != nil {
		testenv.Missing(t, "the demo, from `make build/programs/demo`")
	}
	// Not t.TempDir, whose path is too long for sockets.
	tmp, err := os.MkdirTemp("", "demo")
	must.NoError(t, err)
	d := &demo{t: t, tmp: tmp, cmd: exec.CommandContext(patient(t), program, append(args, "-simulated")...)}
	d.cmd.Env = append(os.Environ(), "TMPDIR="+tmp)
	d.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	d.cmd.Cancel = d.ctrlC
	out, err := d.cmd.StdoutPipe()
	must.NoError(t, err)
	d.cmd.Stderr, d.lines = d.cmd.Stdout, bufio.NewScanner(out)
	must.NoError(t, d.cmd.Start())
	t.Cleanup(func() {
		if d.cmd.ProcessState == nil {
			_, _ = d.ctrlC(), d.cmd.Wait()
		}
		must.NoError(t, os.RemoveAll(tmp))
	})
	return d
}

// ctrlC signals the whole process group, as a terminal does.
func (d *demo) ctrlC() error { return syscall.Kill(-d.cmd.Process.Pid, syscall.SIGINT) }

// reach reads on to the next line with this text, and returns it.
func (d *demo) reach(text string) string {
	d.t.Helper()
	for d.lines.Scan() {
		fmt.Fprintln(&d.printed, d.lines.Text())
		if strings.Contains(d.lines.Text(), text) {
			return d.lines.Text()
		}
	}
	d.t.Fatalf("the demo ended without %q:\n%s", text, &d.printed)
	return ""
}

// paste runs the next command that the demo prints with this text in it.
func (d *demo) paste(text string) (string, error) {
	cmd := exec.CommandContext(patient(d.t), "/bin/sh", "-c", d.reach(text))
	cmd.Env = []string{"PATH=/usr/bin:/bin"}
	out, err := cmd.CombinedOutput()
	return string(out), err
}

// nomad is the demo's own.
func (d *demo) nomad() *api.Client {
	client, err := api.NewClient(&api.Config{Address: regexp.MustCompile(`http://[\d.:]+`).FindString(d.printed.String())})
	must.NoError(d.t, err)
	d.t.Cleanup(client.Close)
	return client
}

// runCopy runs a copy of the user's own job that computes for ever, with these lines in its gpu block.
// The copy runs the static workload, since the simulated card counts no kernel as work.
func (d *demo) runCopy(name, gpu string) {
	own, err := os.ReadFile(regexp.MustCompile(`\S+/mine.nomad.hcl`).FindString(d.printed.String()))
	must.NoError(d.t, err)
	jobs := d.nomad().Jobs()
	changes := strings.NewReplacer(`"mine"`, `"`+name+`"`, "workload/cudahog", "simcard/workload", `"sleep", "30s"`, `"busy", "50", "forever"`, `memory = "2GiB"`, gpu)
	job, err := jobs.ParseHCL(changes.Replace(string(own)), false)
	must.NoError(d.t, err)
	_, _, err = jobs.Register(job, nil)
	must.NoError(d.t, err)
}

func (d *demo) allocIDs() (ids []string) {
	allocs, _, err := d.nomad().Allocations().List(nil)
	must.NoError(d.t, err)
	for _, a := range allocs {
		ids = append(ids, a.ID)
	}
	return ids
}

// traces lists, by kind, what exists of the demo and these allocations.
func (d *demo) traces(allocIDs []string) map[string][]string {
	found := map[string][]string{}
	note := func(kind, name, text string) {
		if slices.ContainsFunc(append(allocIDs, d.tmp), func(mark string) bool { return strings.Contains(text, mark) }) {
			found[kind] = append(found[kind], name)
		}
	}
	// Other tests' processes and cgroups come and go meanwhile, so errors are expected.
	for _, part := range []string{"cmdline", "environ", "cgroup"} {
		paths, _ := filepath.Glob("/proc/[0-9]*/" + part)
		for _, path := range paths {
			text, _ := os.ReadFile(path)
			note("process", path, string(text))
		}
	}
	_ = filepath.WalkDir("/sys/fs/cgroup", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			note("cgroup", path, path)
		}
		return nil
	})
	mounts, err := os.ReadFile("/proc/self/mountinfo")
	must.NoError(d.t, err)
	for mount := range strings.Lines(string(mounts)) {
		note("mount", mount, mount)
	}
	files, err := filepath.Glob(d.tmp + "/*")
	must.NoError(d.t, err)
	for _, file := range files {
		note("file", file, file)
	}
	return found
}

// endsClean requires this exit code, and that nothing is left.
func (d *demo) endsClean(code int, allocIDs []string) {
	d.t.Helper()
	d.reach("the demo's files are gone")
	_ = d.cmd.Wait() // the code is checked below
	must.Eq(d.t, code, d.cmd.ProcessState.ExitCode(), must.Sprint(&d.printed))
	must.MapEmpty(d.t, d.traces(allocIDs), must.Sprint(d.traces(allocIDs)))
}

func TestDemoTellsItsStoryAndTakesTheUsersOwnJob(t *testing.T) {
	t.Parallel()
	scraper := startPrometheus(t)
	d := startDemo(t, "-stay", "-metrics", demoMetrics)
	d.reach("What happened")
	containsAll(t, d.printed.String(), "two simulated RTX 4090s", "http://127.0.0.1:4646/ui", "GPU share granted: "+quarterText,
		"greedy     Failed with exit code 1. GPU out of memory: the task asked for 8,976 MiB", "the card has 5,216 MiB, of which 5,216 MiB were free",
		"latecomer  Waiting for GPU", "hog        Failed with exit code 137. GPU share exceeded", "trainer    "+retrying, "trainer    Succeeded",
		"chatbot    Asleep: no request", `200 OK after`, "Hello from start 2 of the chatbot")
	must.RegexMatch(t, regexp.MustCompile(`server     Its allocation waited (\d{3}ms|[\d.]+s) and succeeded`), d.printed.String())
	must.StrNotContains(t, d.printed.String(), "server     "+retrying)
	d.reach("The greedy job was refused")
	d.reach("gpushare reran it")
	trainersLink := d.reach("trainer    succeeded")
	must.True(t, slices.ContainsFunc(d.allocIDs(), func(id string) bool { return strings.Contains(trainersLink, "/ui/allocations/"+id) }))

	for _, text := range []string{"job run", "use=3GiB"} {
		out, err := d.paste(text)
		must.NoError(t, err, must.Sprint(out))
	}
	status := d.reach("gpushare status")
	eventually(t, func() error {
		out, err := exec.Command("/bin/sh", "-c", status).CombinedOutput()
		return expect(err == nil && regexp.MustCompile(`out_of_memory +mine/work`).Match(out), "%v: %s", err, out)
	})
	d.reach("until you press Ctrl-C")

	// The story has no loan and no compute, and its queue and its drain can fall between two scrapes.
	out, err := exec.Command("/bin/sh", "-c", strings.Replace(status, "gpushare status", "gpushare drain 1", 1)).CombinedOutput()
	must.NoError(t, err, must.Sprint(string(out)))
	d.runCopy("borrower", "memory = \"768MiB\"\nmemory_max = \"2GiB\"")
	anyone := laptop{t: t, address: d.nomad().Address()}
	anyone.sees("running 1,024 768")
	d.runCopy("waiter", "fraction = 1")
	must.StrNotContains(t, anyone.sees("1. waiter/work", "asleep"), "Note:")
	t.Run("Prometheus fills the dashboard", scraper.fillsTheDashboard)

	allocIDs := d.allocIDs()
	must.NoError(t, d.ctrlC())
	d.endsClean(0, allocIDs)
}

func TestDemoLeavesNothingAfterTwoInterruptsAmongRunningJobs(t *testing.T) {
	t.Parallel()
	d := startDemo(t, "-port=0")
	d.reach("3. One job")
	allocIDs := d.allocIDs()
	must.MapContainsKeys(t, d.traces(allocIDs), []string{"process", "cgroup", "mount", "file"})
	must.NoError(t, d.ctrlC())
	d.reach("Cleaning up")
	must.NoError(t, d.ctrlC())
	d.endsClean(130, allocIDs)
}

func TestDemoLeavesNothingAfterAnInterruptWhileNomadStarts(t *testing.T) {
	t.Parallel()
	d := startDemo(t, "-port=0")
	eventually(t, func() error { return expect(len(d.traces(nil)["file"]) > 0, "the demo has made no file yet") })
	must.NoError(t, d.ctrlC())
	d.endsClean(130, nil)
}
