package guest

import (
	"encoding/json"
	"fmt"
	"iter"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/sandbox"
)

// longestLabel bounds the names that a job can fill with anything.
const longestLabel = 256

// taskFolder is <alloc_dir>/<allocation>/<task>.
var taskFolder = regexp.MustCompile(`^(/.*/(` + allocID + `))/([^/]+)$`)

// launcher is a process of root's that is outside a cgroup, and has a child in it.
type launcher struct {
	Process
	args []string
}

// is goes by the start of the program's name, which may end in a version.
func (l launcher) is(program string) bool {
	return len(l.args) > 0 && strings.HasPrefix(filepath.Base(l.args[0]), program)
}

func (l launcher) flag(name string) string {
	if i := slices.Index(l.args, name); i >= 0 && i+1 < len(l.args) {
		return l.args[i+1]
	}
	return ""
}

func (m *Machine) launchers(pids []int) iter.Seq[launcher] {
	return func(yield func(launcher) bool) {
		for _, pid := range pids {
			child, err := m.stat(pid)
			if err != nil || slices.Contains(pids, child.PPID) {
				continue
			}
			if l, ok := m.launcher(child.PPID); ok && !yield(l) {
				return
			}
		}
	}
}

func (m *Machine) launcher(pid int) (l launcher, ok bool) {
	p, err := m.process(pid)
	if err != nil {
		return l, false
	}
	// Any user can start a process with a launcher's arguments.
	if status, err := p.NewStatus(); err != nil || status.UIDs[0] != uint64(os.Getuid()) {
		return l, false
	}
	stat, err := p.Stat()
	args, _ := p.CmdLine() // it may have ended
	return launcher{Process{pid, stat.Starttime}, args}, err == nil
}

// container reads the config that the engine gave to its runtime. That has the
// environment as Nomad set it, whatever the task has done to it since.
// A container that is no task's has no Alloc.
func (m *Machine) container(cgroup, id string) Task {
	pids, _ := cgroups.GetAllPids(cgroup) // it may have ended
	for l := range m.launchers(pids) {
		var driver, bundle string
		switch {
		case l.is("containerd-shim") && l.flag("-id") == id:
			driver, bundle = "docker", fmt.Sprintf("%s/%d/cwd", m.proc, l.PID)
		case l.is("conmon") && l.flag("-c") == id:
			driver, bundle = "podman", l.flag("-b")
		default:
			// The runtime is the parent too while it creates the container, but it does not stay.
			continue
		}
		var spec specs.Spec
		text, _ := os.ReadFile(bundle + "/config.json") // no text is no JSON
		if json.Unmarshal(text, &spec) != nil || spec.Process == nil {
			continue
		}
		return Task{Driver: driver, Cgroup: cgroup, Launcher: l.Process}.in(mountedTask(spec.Mounts), spec.Process.Env)
	}
	return Task{}
}

// mountedTask is the task whose `local` folder Nomad mounted. A job can add
// mounts that look the same but cannot remove Nomad's, so with two there is no answer.
func mountedTask(mounts []specs.Mount) (folder string) {
	for _, mount := range mounts {
		dir, isLocal := strings.CutSuffix(filepath.Clean(mount.Source), "/local")
		if !isLocal || !taskFolder.MatchString(dir) {
			continue
		}
		if folder != "" && folder != dir {
			return ""
		}
		folder = dir
	}
	return folder
}

// executed identifies a task of Nomad's executor, which logs to the task's folder.
func (m *Machine) executed(cgroup string) Task {
	pids, _ := cgroups.GetPids(cgroup) // it may have ended
	for l := range m.launchers(pids) {
		var config struct {
			LogFile     string
			FSIsolation bool
		}
		if len(l.args) != 3 || l.args[1] != "executor" || json.Unmarshal([]byte(l.args[2]), &config) != nil {
			continue
		}
		t := Task{Driver: "raw_exec", Cgroup: cgroup, Launcher: l.Process}.in(filepath.Dir(config.LogFile), m.environment(pids))
		// A restart's executor adds to the same log.
		t.Launched = birth(config.LogFile)
		if config.FSIsolation {
			t.Driver = "exec"
		}
		// A raw_exec job can choose another cgroup, which others may be in too.
		if own, name := t.Alloc+"."+t.Name, filepath.Base(cgroup); name == own || name == own+".scope" {
			return t
		}
	}
	return Task{}
}

// environment is that of the first process that still has Nomad's.
func (m *Machine) environment(pids []int) []string {
	for _, pid := range pids {
		if p, err := m.process(pid); err == nil {
			env, _ := p.Environ() // it may have ended
			if slices.ContainsFunc(env, func(pair string) bool { return strings.HasPrefix(pair, "NOMAD_ALLOC_ID=") }) {
				return env
			}
		}
	}
	return nil
}

// in names the task after its folder.
func (t Task) in(folder string, env []string) Task {
	parts := taskFolder.FindStringSubmatch(folder)
	if parts == nil {
		return t
	}
	t.AllocDir, t.Alloc, t.Name, t.Env = parts[1], parts[2], parts[3], map[string]string{}
	for _, pair := range env {
		name, value, _ := strings.Cut(pair, "=")
		t.Env[name] = value
	}
	label := func(name string) string {
		return strings.ToValidUTF8(t.Env[name][:min(len(t.Env[name]), longestLabel)], "")
	}
	t.Namespace, t.Job = label("NOMAD_NAMESPACE"), label("NOMAD_JOB_NAME")
	t.JobID, t.ParentID = label("NOMAD_JOB_ID"), label("NOMAD_JOB_PARENT_ID")
	// With a sticky disk, every task's folder is made before any task starts. Its tmp is not.
	t.Prepared = slices.MaxFunc([]time.Time{birth(folder), birth(folder + "/tmp")}, time.Time.Compare)
	return t
}

// birth follows no link, as a task could point one anywhere.
func birth(path string) time.Time { return sandbox.Birth(path, unix.AT_SYMLINK_NOFOLLOW) }
