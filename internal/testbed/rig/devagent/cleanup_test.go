package devagent

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

func TestDetachedDescendantIsKilledAndAStrangerIsNot(t *testing.T) {
	testenv.Root(t)
	stranger := exec.CommandContext(t.Context(), "sleep", "600")
	must.NoError(t, stranger.Start())
	t.Cleanup(func() { _ = stranger.Wait() })

	a := &agent{nomad: filepath.Join(t.TempDir(), "nomad"), dir: t.TempDir()}
	must.NoError(t, os.WriteFile(a.nomad, []byte("#!/bin/sh\nsetsid env -i sleep 600 & printf $!"), 0o755))
	var f family
	must.NoError(t, a.launch(nil, f.join))
	<-a.exited
	output, err := os.ReadFile(a.LogPath())
	must.NoError(t, err)
	orphan, err := strconv.Atoi(string(output))
	must.NoError(t, err)
	must.True(t, alive(orphan))

	must.NoError(t, f.kill())
	must.False(t, alive(orphan))
	must.True(t, alive(stranger.Process.Pid))
}

func TestLastClientRemovesOnlyTheCgroupsThatAreNew(t *testing.T) {
	testenv.Root(t)
	// Plain folders stand in for the cgroups, which other programs' clients
	// share. Isolate keeps these mounts from the machine.
	for _, dir := range []string{cgroupRoot, filepath.Dir(cgroupsBefore)} {
		must.NoError(t, unix.Mount("test", dir, "tmpfs", 0, ""))
		t.Cleanup(func() { must.NoError(t, unix.Unmount(dir, 0)) })
	}
	old, made := filepath.Join(cgroupRoot, "memory/nomad"), filepath.Join(cgroupRoot, "cpuset/nomad")
	must.NoError(t, os.MkdirAll(old, 0o755))

	first, err := leaseCgroups()
	must.NoError(t, err)
	must.NoError(t, os.MkdirAll(filepath.Join(made, "share"), 0o755))
	second, err := leaseCgroups()
	must.NoError(t, err)

	must.NoError(t, first.release())
	// A client that has mounted its own cgroups is not the last either.
	must.NoError(t, unix.Mount("private", cgroupRoot, "tmpfs", 0, ""))
	private, err := leaseCgroups()
	must.NoError(t, err)
	must.NoError(t, errors.Join(private.release(), unix.Unmount(cgroupRoot, 0)))
	must.DirExists(t, filepath.Join(made, "share"))
	must.NoError(t, second.release())
	must.DirNotExists(t, made)
	must.DirExists(t, old)
	must.FileNotExists(t, cgroupsBefore)
}
