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

	"github.com/gpushare/gpushare/internal/testenv"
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
	t.Parallel()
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

// allocIDs asks the demo's own Nomad.
func (d *demo) allocIDs() (ids []string) {
	client, err := api.NewClient(&api.Config{Address: regexp.MustCompile(`http://[\d.:]+`).FindString(d.printed.String())})
	must.NoError(d.t, err)
	defer client.Close()
	allocs, _, err := client.Allocations().List(nil)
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
	d := startDemo(t, "-stay")
	d.reach("What happened")
	containsAll(t, d.printed.String(), "two simulated RTX 4090s", "http://127.0.0.1:4646/ui", "GPU share granted: "+quarterText,
		"latecomer  Waiting for GPU", "hog        Failed with exit code 137. GPU share exceeded", "trainer    "+retrying, "trainer    Succeeded")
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
		return expect(err == nil && strings.Contains(string(out), "share_exceeded  mine/work"), "%v: %s", err, out)
	})
	d.reach("until you press Ctrl-C")
	allocIDs := d.allocIDs()
	must.NoError(t, d.ctrlC())
	d.endsClean(0, allocIDs)
}

func TestDemoLeavesNothingAfterTwoInterruptsAmongRunningJobs(t *testing.T) {
	d := startDemo(t, "-port=0")
	d.reach("2. One job")
	allocIDs := d.allocIDs()
	must.MapContainsKeys(t, d.traces(allocIDs), []string{"process", "cgroup", "mount", "file"})
	must.NoError(t, d.ctrlC())
	d.reach("Cleaning up")
	must.NoError(t, d.ctrlC())
	d.endsClean(130, allocIDs)
}

func TestDemoLeavesNothingAfterAnInterruptWhileNomadStarts(t *testing.T) {
	d := startDemo(t, "-port=0")
	eventually(t, func() error { return expect(len(d.traces(nil)["file"]) > 0, "the demo has made no file yet") })
	must.NoError(t, d.ctrlC())
	d.endsClean(130, nil)
}
