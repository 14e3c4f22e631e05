package devagent

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// mountSource tells our mounts from the machine's in the mount table.
const mountSource = "devagent"

// ProvideCgroups mounts the kernel's cgroups if none are mounted, or says why
// a client could not use them. Call it after Isolate, which keeps the mounts private.
func ProvideCgroups() error {
	// The mount table would also list cgroups that another mount hides.
	dirs, _ := filepath.Glob(cgroupRoot + "/*") // the pattern is well formed
	var mounted bool
	for _, dir := range append(dirs, cgroupRoot) {
		var fs unix.Statfs_t
		if unix.Statfs(dir, &fs) != nil || fs.Type != unix.CGROUP_SUPER_MAGIC && fs.Type != unix.CGROUP2_SUPER_MAGIC {
			continue
		}
		// Whoever made the container chose this, so it is not ours to mount over.
		if mounted = true; fs.Flags&unix.ST_RDONLY != 0 {
			return fmt.Errorf("%s is read-only, so Nomad cannot make cgroups: give the container writable ones", cgroupRoot)
		}
	}
	if !mounted {
		if err := mountCgroups(); err != nil {
			return fmt.Errorf("no cgroups are mounted, and mounting them on %s failed: %w", cgroupRoot, err)
		}
	}
	return checkTopCgroup(cgroupRoot)
}

// mountCgroups follows the kernel: a controller that is bound to version 1 is missing from version 2.
func mountCgroups() error {
	self, err := procfs.Self()
	if err != nil {
		return err
	}
	hierarchies, err := self.Cgroups()
	if err != nil {
		return err
	}
	hierarchies = slices.DeleteFunc(hierarchies, func(h procfs.Cgroup) bool {
		return len(h.Controllers) == 0 || strings.HasPrefix(h.Controllers[0], "name=")
	})
	if len(hierarchies) == 0 {
		return unix.Mount(mountSource, cgroupRoot, "cgroup2", 0, "")
	}
	if err := unix.Mount(mountSource, cgroupRoot, "tmpfs", 0, "mode=755"); err != nil {
		return err
	}
	for _, h := range hierarchies {
		// Controllers that share a hierarchy can only be mounted together.
		together := strings.Join(h.Controllers, ",")
		for _, controller := range h.Controllers {
			dir := filepath.Join(cgroupRoot, controller)
			if err := os.Mkdir(dir, 0o755); err != nil {
				return err
			}
			if err := unix.Mount(mountSource, dir, "cgroup", 0, together); err != nil {
				return fmt.Errorf("%s: %w", together, err)
			}
		}
	}
	return nil
}

// checkTopCgroup refuses a container's own top cgroup on version 2 while processes
// are in it. Only the machine's true root may have both processes and limited children.
func checkTopCgroup(dir string) error {
	if _, err := os.Stat(filepath.Join(dir, "cgroup.type")); err != nil {
		return nil // the true root has no such file, nor has version 1
	}
	pids, err := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
	if len(pids) > 0 {
		return fmt.Errorf("%s is a container's cgroup with processes in it, so Nomad cannot set limits below it: give the container the host's cgroup namespace", dir)
	}
	return err
}
