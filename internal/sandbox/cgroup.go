package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/manager"
	"github.com/prometheus/procfs"
)

const cgroupMount = "/sys/fs/cgroup"

// Cgroup is a control group, on v1 or v2. It need not exist.
type Cgroup struct {
	// Path is the same in every hierarchy.
	Path string `json:"path"`
	// Nested is true inside a cgroup that Nomad made for this task alone.
	Nested bool `json:"nested"`
}

// TaskCgroup picks the cgroup of the task with this key, given the path that
// Nomad sent. On v1 that path is a cpuset shared by all tasks, and is left alone.
func TaskCgroup(key, nomadPath string) Cgroup {
	scope, inside := strings.CutPrefix(nomadPath, cgroupMount)
	switch {
	case !cgroups.IsCgroup2UnifiedMode():
		return Cgroup{Path: "/nomad/gpushare-" + key}
	case inside && strings.HasSuffix(scope, ".scope"):
		return Cgroup{Path: path.Join(scope, "gpushare-"+key), Nested: true}
	default:
		return Cgroup{Path: "/nomad.slice/gpushare-" + key}
	}
}

// HasCgroup2 reports whether tasks are in a v2 hierarchy, alone or beside v1.
func HasCgroup2() bool { return cgroups.IsCgroup2UnifiedMode() || cgroups.IsCgroup2HybridMode() }

// CheckCgroups fails on a machine that has none mounted.
func CheckCgroups() error {
	if _, err := (Cgroup{Path: "/gpushare"}).manager(); err != nil {
		return fmt.Errorf("no task can start without cgroups (%w): mount them at %s, and restart the agent", err, cgroupMount)
	}
	return nil
}

func (c Cgroup) manager() (cgroups.Manager, error) {
	if c.Path == "" {
		return nil, errors.New("the cgroup has no path")
	}
	return manager.New(&cgroups.Cgroup{Path: c.Path, Resources: &cgroups.Resources{SkipDevices: true}})
}

func (c Cgroup) add(pid int) error {
	m, err := c.manager()
	if err != nil {
		return err
	}
	return m.Apply(pid)
}

// Create makes the cgroup ahead of an attempt, and returns its v2 folder.
func (c Cgroup) Create() (string, error) {
	m, err := c.manager()
	if err != nil {
		return "", err
	}
	return m.Path(""), m.Apply(-1)
}

// Pids lists the cgroup's processes.
func (c Cgroup) Pids() ([]int, error) {
	dir := path.Join(cgroupMount, c.Path)
	if !cgroups.IsCgroup2UnifiedMode() {
		// The watchdog calls this often, and a manager would look up every controller.
		dir = path.Join(cgroupMount, "pids", c.Path)
	}
	pids, err := cgroups.GetPids(dir)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENODEV) {
		return nil, nil
	}
	if err != nil {
		// The task must still be measured and stopped, so ask each process instead.
		return c.claimants()
	}
	return pids, nil
}

// claimants lists the processes that name this cgroup as theirs. It is far slower than the cgroup's own list.
func (c Cgroup) claimants() (pids []int, err error) {
	all, err := procfs.AllProcs()
	for _, p := range all {
		own, _ := p.Cgroups() // it may have ended
		if slices.ContainsFunc(own, func(g procfs.Cgroup) bool { return g.Path == c.Path }) {
			pids = append(pids, p.PID)
		}
	}
	return pids, err
}

// Kill sends SIGKILL to the cgroup's processes. A child forked meanwhile dies
// with the attempt's pid namespace, which ends with the main process.
func (c Cgroup) Kill() error {
	err := KillAll(c.Pids)
	_ = c.freeze(cgroups.Thawed) // on cgroup v1 a parked process dies only then; the cgroup may be gone
	return err
}

func (c Cgroup) freeze(state cgroups.FreezerState) error {
	m, err := c.manager()
	if err != nil {
		return err
	}
	return m.Freeze(state)
}

// KillAll sends SIGKILL to the processes in a list.
func KillAll(list func() ([]int, error)) error {
	before, err := list()
	if err != nil {
		return err
	}
	// A handle pins a process, so a pid still listed afterwards has not been reused.
	var handles []*os.Process
	for _, pid := range before {
		if p, err := os.FindProcess(pid); err == nil {
			handles = append(handles, p)
		}
	}
	after, err := list()
	slices.Sort(after)
	for _, p := range handles {
		if _, listed := slices.BinarySearch(after, p.Pid); listed {
			_ = p.Kill() // it may just have ended
		}
		_ = p.Release()
	}
	return err
}

// Remove kills what is in the cgroup and deletes it. It fails if a process will not die.
func (c Cgroup) Remove() error {
	m, err := c.manager()
	if err != nil {
		return err
	}
	for deadline := time.Now().Add(10 * time.Second); time.Now().Before(deadline); time.Sleep(2 * time.Millisecond) {
		pids, err := c.Pids()
		if err != nil {
			return err
		}
		if len(pids) == 0 {
			return m.Destroy()
		}
		if err := c.Kill(); err != nil {
			return err
		}
	}
	return fmt.Errorf("the processes of cgroup %s do not end", c.Path)
}
