package guest

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/shoenig/test/must"
)

const (
	alloc      = "11111111-2222-3333-4444-555555555555"
	otherAlloc = "99999999-2222-3333-4444-555555555555"
	taskDir    = "/nomad/alloc/" + alloc + "/work"

	launcherPID, taskPID = 10, 11
)

var id = strings.Repeat("ab", 32)

func TestMain(m *testing.M) {
	cgroups.TestMode = true // plain folders stand in for cgroups
	os.Exit(m.Run())
}

// fake is a /proc and a cgroup tree with one task.
type fake struct {
	*Machine
	t *testing.T
}

func (f fake) write(path, text string) {
	must.NoError(f.t, os.MkdirAll(filepath.Dir(path), 0o755))
	must.NoError(f.t, os.WriteFile(path, []byte(text), 0o644))
}

func (f fake) start(pid, parent, started, uid int, args ...string) {
	dir := fmt.Sprint(f.proc, "/", pid)
	f.write(dir+"/stat", fmt.Sprintf("%d (x) S %d %s%d%s\n", pid, parent, strings.Repeat("0 ", 17), started, strings.Repeat(" 0", 30)))
	f.write(dir+"/status", fmt.Sprintf("Uid:\t%[1]d\t%[1]d\t%[1]d\t%[1]d\n", uid))
	f.write(dir+"/cmdline", strings.Join(args, "\x00")+"\x00")
	f.write(dir+"/environ", "NOMAD_ALLOC_ID="+otherAlloc+"\x00NOMAD_JOB_NAME=job\x00")
}

type setup struct {
	cgroup   string
	launcher []string
	mounts   []string
	notRoot  bool
}

func newFake(t *testing.T, s setup) fake {
	f := fake{&Machine{proc: t.TempDir(), cgroups: t.TempDir()}, t}
	bundle, uid := fmt.Sprint(f.proc, "/", launcherPID, "/cwd"), os.Getuid()
	if s.launcher[0] == "conmon" {
		bundle = t.TempDir()
		s.launcher = append(s.launcher, "-b", bundle)
	}
	if s.notRoot {
		uid++
	}
	f.start(launcherPID, 1, 100, uid, s.launcher...)
	f.start(taskPID, launcherPID, 101, uid, "python")
	for dir, pids := filepath.Join(f.cgroups, s.cgroup), fmt.Sprintln(taskPID); dir != f.cgroups; dir, pids = filepath.Dir(dir), "" {
		f.write(dir+"/cgroup.procs", pids)
	}
	spec := specs.Spec{Process: &specs.Process{Env: []string{"NOMAD_ALLOC_ID=" + otherAlloc, "NOMAD_JOB_NAME=job"}}}
	for _, source := range s.mounts {
		spec.Mounts = append(spec.Mounts, specs.Mount{Source: source})
	}
	text, err := json.Marshal(spec)
	must.NoError(t, err)
	f.write(bundle+"/config.json", string(text))
	return f
}

var (
	shim, conmon = []string{"containerd-shim-runc-v2", "-id", id}, []string{"conmon", "-c", id}
	nomads       = []string{"/nomad/alloc/" + alloc + "/alloc", taskDir + "/local", taskDir + "/secrets", "/usr/local"}
)

func executor(isolated bool) []string {
	return []string{"nomad", "executor", fmt.Sprintf(`{"LogFile":%q,"FSIsolation":%t}`, taskDir+"/executor.out", isolated)}
}

func TestTasksAreKnownByWhatAJobCannotChange(t *testing.T) {
	for driver, setups := range map[string][]setup{
		"docker":   {{cgroup: "docker/" + id, launcher: shim}, {cgroup: "system.slice/docker-" + id + ".scope", launcher: shim}},
		"podman":   {{cgroup: "libpod_parent/libpod-" + id, launcher: conmon}, {cgroup: "nomad.slice/libpod-" + id + ".scope/container", launcher: conmon}},
		"exec":     {{cgroup: "nomad/" + alloc + ".work", launcher: executor(true)}},
		"raw_exec": {{cgroup: "nomad.slice/share.slice/" + alloc + ".work.scope", launcher: executor(false)}},
	} {
		for _, s := range setups {
			s.mounts = nomads
			f := newFake(t, s)
			found := f.Find()
			must.Len(t, 1, found, must.Sprint(s.cgroup))
			task := found[0]
			must.Eq(t, []string{driver, alloc, "work", "job", filepath.Dir(taskDir)}, []string{task.Driver, task.Alloc, task.Name, task.Job, task.AllocDir})
			pids, err := f.Pids(task)
			must.NoError(t, err)
			must.Eq(t, []int{taskPID}, pids)
		}
	}
}

func TestNothingInDoubtIsATask(t *testing.T) {
	for name, s := range map[string]setup{
		"a container that Nomad did not start":    {cgroup: "docker/" + id, launcher: shim, mounts: []string{"/usr/local"}},
		"one with a second task's folder":         {cgroup: "docker/" + id, launcher: shim, mounts: append([]string{taskDir + "/local/" + otherAlloc + "/work/local"}, nomads...)},
		"one that a user started":                 {cgroup: "user.slice/libpod-" + id + ".scope", launcher: conmon, mounts: nomads, notRoot: true},
		"one under another container's shim":      {cgroup: "docker/" + strings.Repeat("c", 64), launcher: shim, mounts: nomads},
		"one that runc is still creating":         {cgroup: "docker/" + id, launcher: []string{"runc", "create", "--bundle", "/run/" + id, id}, mounts: nomads},
		"a task in the agent's cgroup":            {cgroup: "system.slice/nomad.service", launcher: executor(false)},
		"a task that chose another task's cgroup": {cgroup: "nomad/" + otherAlloc + ".work", launcher: executor(false)},
		"a task of our own":                       {cgroup: "nomad.slice/share.slice/" + alloc + ".work.scope/gpushare-1", launcher: []string{"gpushare-supervisor"}},
	} {
		must.SliceEmpty(t, newFake(t, s).Find(), must.Sprint(name))
	}
}

func TestARestartInTheSameCgroupIsAnotherStart(t *testing.T) {
	for _, s := range []setup{{cgroup: "nomad/" + alloc + ".work", launcher: executor(true)}, {cgroup: "docker/" + id, launcher: shim, mounts: nomads}} {
		f := newFake(t, s)
		first := f.Find()[0]
		f.start(launcherPID, 1, 200, os.Getuid(), s.launcher...)
		for task, want := range map[*Task][]int{&first: nil, &f.Find()[0]: {taskPID}} {
			pids, err := f.Pids(*task)
			must.NoError(t, err)
			must.Eq(t, want, pids)
		}
	}
}

func TestAnEnvironmentIsReadUntilTwoLooksAgree(t *testing.T) {
	f := newFake(t, setup{cgroup: "nomad/" + alloc + ".work", launcher: executor(true)})
	const cut = "NOMAD_ALLOC_ID=" + alloc + "\x00"
	const whole = cut + "NOMAD_JOB_NAME=job\x00"
	for i, look := range []struct{ env, job string }{{"", ""}, {"", ""}, {cut, ""}, {whole, "job"}, {whole, "job"}, {cut, "job"}} {
		f.write(fmt.Sprint(f.proc, "/", taskPID, "/environ"), look.env)
		must.Eq(t, look.job, f.Find()[0].Job, must.Sprint("look ", i))
	}
}

func TestOnlyAReservationMadeDuringItsSetupCanBeATasks(t *testing.T) {
	// As with a sticky disk, its folder is there long before it is set up.
	folder := filepath.Join(t.TempDir(), alloc, "work")
	must.NoError(t, os.MkdirAll(folder, 0o755))
	if birth(folder).IsZero() {
		t.Skip("this file system does not record when a folder was made")
	}
	// between is a time that files made before and after it can be told from.
	between := func() time.Time {
		for at := time.Now().Add(2 * fileClockLag); ; time.Sleep(time.Millisecond) {
			if birth(t.TempDir()).After(at) {
				return at
			}
		}
	}
	log := folder + "/executor.out"
	f := newFake(t, setup{cgroup: "nomad/" + alloc + ".work", launcher: []string{"nomad", "executor", fmt.Sprintf(`{"LogFile":%q}`, log)}})
	prestarts := between()
	must.NoError(t, os.Mkdir(folder+"/tmp", 0o755))
	own := time.Now()
	f.write(log, "")
	poststarts := between()
	task := f.Find()[0]
	must.Eq(t, []bool{false, true, false}, []bool{task.CouldReserveAt(prestarts), task.CouldReserveAt(own), task.CouldReserveAt(poststarts)})
}
