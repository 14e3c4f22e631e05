// Package guest finds the tasks that Nomad's other drivers run on this machine.
//
// A task is known by its cgroup and by its launcher: the process outside that
// cgroup which started it. A job can change neither.
package guest

import (
	"errors"
	"io/fs"
	"maps"
	"path/filepath"
	"regexp"
	"syscall"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/prometheus/procfs"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/sandbox"
)

const allocID = `[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}`

// fileClockLag is how early a file's times can be, as their clock moves only at the kernel's tick.
const fileClockLag = 10 * time.Millisecond

// These cgroups hold one task each. A process in any other is never taken for a task's.
var (
	containerCgroup = regexp.MustCompile(`^(?:docker-|libpod-)?([0-9a-f]{64})(?:\.scope)?$`)
	executorCgroup  = regexp.MustCompile(`^` + allocID + `\.`)
)

// Task is one start of another driver's task.
type Task struct {
	// Task's Namespace and Job are only what its environment says. Alloc and Name are certain.
	model.Task
	// JobID and ParentID are from its environment too.
	JobID    string `json:"job_id"`
	ParentID string `json:"parent_id"`

	Driver   string `json:"driver"`
	AllocDir string `json:"alloc_dir"`
	// Cgroup is a folder. Nomad uses it again for a restart, which has a new Launcher.
	Cgroup   string  `json:"cgroup"`
	Launcher Process `json:"launcher"`

	// Env holds secrets, and is not saved.
	Env map[string]string `json:"-"`
	// Nomad reserves a task's devices after it has Prepared the task's folder, and before it has
	// first Launched the task. Each is zero where it is not known.
	Prepared, Launched time.Time `json:"-"`
}

// CouldReserveAt is false if a reservation of that time must be another task's.
func (t Task) CouldReserveAt(made time.Time) bool {
	return !made.Before(t.Prepared) && (t.Launched.IsZero() || made.Before(t.Launched.Add(fileClockLag)))
}

// Process is told from later ones with the same pid by its start.
type Process struct {
	PID     int    `json:"pid"`
	Started uint64 `json:"started"`
}

// Machine is where the tasks are looked for.
type Machine struct {
	proc, cgroups string
	// last is what the last Find saw in each cgroup.
	last map[string]sighting
}

// sighting is not read again once it is settled, for as long as its launcher
// lives. To read a process's environment is to wait for its memory, which may be stuck.
type sighting struct {
	Task
	settled bool
}

// ThisMachine is the real one.
func ThisMachine() *Machine {
	m := &Machine{proc: "/proc", cgroups: "/sys/fs/cgroup"}
	if !cgroups.IsCgroup2UnifiedMode() {
		// Of version 1's hierarchies, every driver uses this one.
		m.cgroups += "/freezer"
	}
	return m
}

// Find lists the tasks that are running, and leaves out any that is in doubt. It is not safe for concurrent use.
func (m *Machine) Find() (found []Task) {
	last := m.last
	m.last = map[string]sighting{}
	_ = filepath.WalkDir(m.cgroups, func(dir string, entry fs.DirEntry, _ error) error { // cgroups come and go
		if entry == nil || !entry.IsDir() {
			return nil
		}
		s := last[dir]
		switch container := containerCgroup.FindStringSubmatch(entry.Name()); {
		case s.settled && m.lives(s.Launcher):
		case container != nil:
			s = sighting{m.container(dir, container[1]), true}
		case executorCgroup.MatchString(entry.Name()):
			// A task that is starting has no environment yet, and an exec can cut a reading short.
			t := m.executed(dir)
			s = sighting{t, len(t.Env) > 0 && t.Launcher == s.Launcher && maps.Equal(t.Env, s.Env)}
		default:
			return nil
		}
		if m.last[dir] = s; s.Alloc != "" {
			found = append(found, s.Task)
		}
		// The cgroups below are the task's own doing.
		return fs.SkipDir
	})
	return found
}

// Pids lists the task's processes. There are none once this start of it has ended.
func (m *Machine) Pids(t Task) ([]int, error) {
	pids, err := cgroups.GetAllPids(t.Cgroup)
	// In this order, so that the list cannot be that of a restart.
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENODEV) || !m.lives(t.Launcher) {
		return nil, nil
	}
	return pids, err
}

func (m *Machine) lives(p Process) bool {
	stat, err := m.stat(p.PID)
	return err == nil && stat.Starttime == p.Started && stat.State != "Z"
}

// Kill sends SIGKILL to the task's processes.
func (m *Machine) Kill(t Task) error {
	return sandbox.KillAll(func() ([]int, error) { return m.Pids(t) })
}

func (m *Machine) process(pid int) (procfs.Proc, error) {
	proc, err := procfs.NewFS(m.proc)
	if err != nil {
		return procfs.Proc{}, err
	}
	return proc.Proc(pid)
}

func (m *Machine) stat(pid int) (procfs.ProcStat, error) {
	p, err := m.process(pid)
	if err != nil {
		return procfs.ProcStat{}, err
	}
	return p.Stat()
}
