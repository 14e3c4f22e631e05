package devagent

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// family is every process that descends from one client, across restarts.
// They are known by a UTS namespace made for the purpose, which unlike a
// parent, a session or a variable stays with a process that detaches.
type family struct {
	// namespace is held open, so that its inode number is never another's.
	namespace *os.File
}

// join moves the calling thread, which must be locked, into the namespace.
func (f *family) join() (err error) {
	if f.namespace != nil {
		return os.NewSyscallError("setns", unix.Setns(int(f.namespace.Fd()), unix.CLONE_NEWUTS))
	}
	if err := unix.Unshare(unix.CLONE_NEWUTS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	f.namespace, err = os.Open("/proc/thread-self/ns/uts")
	return err
}

// Processes lists the living processes that descend from the client: the
// agent, plugins, log collectors, supervisors and tasks.
func (c *Client) Processes() (procfs.Procs, error) { return c.family.members() }

func (f *family) members() (procfs.Procs, error) {
	if f.namespace == nil {
		return nil, nil
	}
	ours, err := f.namespace.Stat()
	if err != nil {
		return nil, err
	}
	all, err := procfs.AllProcs()
	if err != nil {
		return nil, err
	}
	var members procfs.Procs
	others := map[int]procfs.Procs{} // by parent
	for _, p := range all {
		// An error means that the process has ended.
		namespace, err := os.Stat("/proc/" + strconv.Itoa(p.PID) + "/ns/uts")
		if err != nil || p.PID == os.Getpid() {
			continue
		}
		if os.SameFile(namespace, ours) {
			members = append(members, p)
		} else if stat, err := p.Stat(); err == nil {
			others[stat.PPID] = append(others[stat.PPID], p)
		}
	}
	// A container may have a UTS namespace of its own.
	for i := 0; i < len(members); i++ {
		members = append(members, others[members[i].PID]...)
	}
	return members, nil
}

// kill ends every member, and removes the driver's cgroups that they were in.
func (f *family) kill() error {
	if f.namespace == nil {
		return nil
	}
	var vacated []string
	for deadline := time.Now().Add(stopTimeout); ; time.Sleep(pollInterval) {
		members, err := f.members()
		if err != nil {
			return err
		}
		if len(members) == 0 {
			break
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("process %d survives SIGKILL", members[0].PID)
		}
		for _, p := range members {
			cgroups, _ := p.Cgroups() // None if it has just ended.
			for _, cgroup := range slices.CompactFunc(cgroups, func(a, b procfs.Cgroup) bool { return a.Path == b.Path }) {
				if isDrivers(cgroup.Path) {
					vacated = append(vacated, cgroupDirs(cgroup.Path)...)
				}
			}
			if err := unix.Kill(p.PID, unix.SIGKILL); err != nil && !errors.Is(err, unix.ESRCH) {
				return fmt.Errorf("killing process %d: %w", p.PID, err)
			}
		}
	}
	err := f.namespace.Close()
	f.namespace = nil
	for _, dir := range vacated {
		err = errors.Join(err, removeCgroup(dir))
	}
	return err
}
