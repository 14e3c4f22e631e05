package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/testbed/rig/devagent"
)

// containerDriver is where Kubernetes and many GPU containers have NVIDIA's driver.
const containerDriver = "/usr/local/nvidia"

// isolate starts the program afresh in namespaces of its own, and gives it what
// Nomad needs there. An error says why Nomad cannot run; the card can still be asked.
func isolate(scratch string) error {
	if os.Geteuid() != 0 {
		return errors.New("this needs root, for Nomad's cgroups and mounts: run it with sudo, and name your Python with -python")
	}
	if err := devagent.Isolate(); err != nil {
		return fmt.Errorf("%w: in a container, it must be privileged and have the host's pids", err)
	}
	if err := devagent.ProvideCgroups(); err != nil {
		return err
	}
	if err := os.MkdirAll(scratch, 0o755); err != nil {
		return err
	}
	// An image's overlay cannot lie on a container's own. The size is for Nomad to book, and takes no RAM.
	if err := unix.Mount("gpu-check", scratch, "tmpfs", 0, "mode=755,size=64g"); err != nil {
		return fmt.Errorf("mounting a tmpfs on %s: %w", scratch, err)
	}
	return os.Setenv("TMPDIR", scratch)
}

// searchContainerDriver adds the driver's folders to the search paths, from which sudo removes them.
// The loader reads its path only at a program's start, so a change starts this program afresh.
func searchContainerDriver() error {
	var changed bool
	for name, folder := range map[string]string{"LD_LIBRARY_PATH": containerDriver + "/lib64", "PATH": containerDriver + "/bin"} {
		if folders := filepath.SplitList(os.Getenv(name)); !slices.Contains(folders, folder) {
			changed = true
			if err := os.Setenv(name, strings.Join(append(folders, folder), ":")); err != nil {
				return err
			}
		}
	}
	self, err := os.Executable()
	if err != nil || !changed {
		return err
	}
	return os.NewSyscallError("exec", unix.Exec(self, os.Args, os.Environ()))
}

// machine records what could explain every later failure.
func (s *session) machine(ctx context.Context) (string, error) {
	for _, question := range [][2]string{
		{"system", "uname -a; grep PRETTY /etc/os-release; ldd --version | head -n 1; nproc; grep MemTotal /proc/meminfo"},
		{"privileges", "id; grep -E '^(Cap|Seccomp|NoNewPrivs|NSpid)' /proc/self/status; readlink /proc/self/ns/*; grep locked /proc/self/limits"},
		{"cgroups", "cat /proc/self/cgroup /proc/cgroups; grep -s '' /sys/fs/cgroup/cgroup.controllers /sys/fs/cgroup/cgroup.subtree_control"},
		{"mounts", "grep -E ' / / |cgroup|nvidia' /proc/self/mountinfo; grep -E 'overlay|cgroup' /proc/filesystems"},
		{"driver", "echo $LD_LIBRARY_PATH; ldconfig -p | grep -E 'libcuda\\.|libnvidia-ml'; cat /proc/driver/nvidia/version; ls -l /dev/nvidia* " + containerDriver + "/*"},
		// Last, as it may hang.
		{"nvidia-smi", "! command -v nvidia-smi || nvidia-smi -q"},
	} {
		// What is missing is a fact too, so a command may fail.
		output, err := s.outputOf(ctx, "/bin/sh", "-c", question[1]+"; true")
		s.note(question[0], strings.Split(strings.TrimSpace(output), "\n"))
		if err != nil {
			return "", fmt.Errorf("asking about %s: %w", question[0], err)
		}
	}
	return "its kernel, privileges, cgroups, mounts and NVIDIA files are in the record", nil
}
