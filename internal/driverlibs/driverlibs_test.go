package driverlibs

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/sandbox"
)

// tree makes empty files, and links written as "name>target".
func tree(t *testing.T, entries ...string) string {
	t.Helper()
	root, err := filepath.EvalSymlinks(t.TempDir())
	must.NoError(t, err)
	for _, entry := range entries {
		name, target, isLink := strings.Cut(entry, ">")
		name = filepath.Join(root, name)
		must.NoError(t, os.MkdirAll(filepath.Dir(name), 0o755))
		if isLink {
			must.NoError(t, os.Symlink(target, name))
		} else {
			must.NoError(t, os.WriteFile(name, nil, 0o755))
		}
	}
	return root
}

// given returns the source under root of each file that a task gets, by name.
func given(t *testing.T, root, nvml, running string) map[string]string {
	t.Helper()
	files, err := Find(filepath.Join(root, nvml), running)
	must.NoError(t, err)
	var l sandbox.Launch
	files.Give(&l, map[string]string{})
	sources := map[string]string{}
	for _, m := range l.Mounts {
		must.True(t, m.ReadOnly)
		sources[filepath.Base(m.Target)] = strings.TrimPrefix(m.Source, root+"/")
	}
	return sources
}

func TestOnlyTheDriversFilesAreGiven(t *testing.T) {
	root := tree(t, "nvidia/lib64/libnvidia-ml.so.1", "nvidia/lib64/libcuda.so.570.1", "nvidia/lib64/libcuda.so.1>libcuda.so.570.1",
		"nvidia/lib64/libnvcuvid.so.1>gone", "nvidia/lib64/libc.so.6", "nvidia/lib64/libcudart.so.12", "nvidia/lib64/libcuda.so.1.dpkg-new",
		"nvidia/lib64/libnvidia-folder.so/file", "nvidia/bin/nvidia-smi", "nvidia/bin/nvidia-persistenced")
	must.Eq(t, map[string]string{
		"libnvidia-ml.so.1": "nvidia/lib64/libnvidia-ml.so.1", "nvidia-smi": "nvidia/bin/nvidia-smi",
		"libcuda.so.1": "nvidia/lib64/libcuda.so.570.1", "libcuda.so.570.1": "nvidia/lib64/libcuda.so.570.1", "libcuda.so": "nvidia/lib64/libcuda.so.570.1",
	}, given(t, root, "nvidia/lib64/libnvidia-ml.so.1", "570.1"))
}

func TestDebiansTwoFoldersAreBothSearched(t *testing.T) {
	root := tree(t, "usr/lib/arch/libnvidia-ml.so.1>nvidia/current/libnvidia-ml.so.535.1", "usr/lib/arch/libnvidia-glcore.so.535.1",
		"usr/lib/arch/nvidia/current/libnvidia-ml.so.535.1", "usr/lib/arch/nvidia/current/libcuda.so.1", "usr/bin/nvidia-smi")
	must.MapContainsKeys(t, given(t, root, "usr/lib/arch/libnvidia-ml.so.1", "535.1"),
		[]string{"libnvidia-ml.so.1", "libnvidia-glcore.so.535.1", "libcuda.so.1", "nvidia-smi"})
}

func TestAfterAnUpgradeTheRunningDriversFilesAreGivenWhileTheyLast(t *testing.T) {
	root := tree(t, "a/b/libnvidia-ml.so.1", "a/b/libcuda.so.570.1", "a/b/libcuda.so.580.2", "a/b/libcuda.so.1>libcuda.so.580.2")
	sources := given(t, root, "a/b/libnvidia-ml.so.1", "570.1")
	must.Eq(t, "a/b/libcuda.so.570.1", sources["libcuda.so.1"])
	must.Eq(t, "a/b/libcuda.so.580.2", sources["libcuda.so.580.2"])
	must.NoError(t, os.Remove(filepath.Join(root, "a/b/libcuda.so.570.1")))
	must.Eq(t, "a/b/libcuda.so.580.2", given(t, root, "a/b/libnvidia-ml.so.1", "570.1")["libcuda.so.1"])
}

func TestLibrariesThatTheHostFindsByItselfGoOnlyToImages(t *testing.T) {
	files, env := Files{libraries: map[string]string{CUDA: "/usr/lib/" + CUDA}, standard: true}, map[string]string{}
	files.Give(&sandbox.Launch{}, env)
	must.MapEmpty(t, env)
	files.Give(&sandbox.Launch{Image: "image"}, env)
	must.Eq(t, map[string]string{"LD_LIBRARY_PATH": libDir, "LIBRARY_PATH": libDir}, env)
}
