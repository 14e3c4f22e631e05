package ldcache

import (
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/shoenig/test/must"
)

// listed has glibc's ldconfig read a cache.
func listed(t *testing.T, cache []byte) (lines []string) {
	t.Helper()
	file := filepath.Join(t.TempDir(), "cache")
	must.NoError(t, os.WriteFile(file, cache, 0o644))
	out, err := exec.Command("/sbin/ldconfig", "-p", "-C", file).Output()
	must.NoError(t, err)
	for line := range strings.Lines(string(out)) {
		if fields := strings.Fields(line); slices.Contains(fields, "=>") && !strings.Contains(line, "hwcap") {
			lines = append(lines, fields[0]+" "+fields[len(fields)-1])
		}
	}
	return lines
}

func TestLibrariesGoWhereLdconfigPutsThem(t *testing.T) {
	dir := t.TempDir()
	var files []string
	for _, name := range []string{"libcuda.so.1", "libcuda.so.10", "libcuda.so.9", "libc2.so", "libz.so.1", "libnvidia-ml.so.1"} {
		files = append(files, filepath.Join(dir, name))
		must.NoError(t, exec.Command("cc", "-shared", "-Wl,-soname,"+name, "-o", files[len(files)-1], "-x", "c", os.DevNull).Run())
	}
	// Its root is this machine's, with no link made and no file of its own written.
	ldconfig := func(args ...string) []byte {
		file := filepath.Join(t.TempDir(), "cache")
		must.NoError(t, exec.Command("/sbin/ldconfig", append([]string{"-X", "-i", "-C", file}, args...)...).Run())
		cache, err := os.ReadFile(file)
		must.NoError(t, err)
		return cache
	}
	want := listed(t, ldconfig(dir))
	for _, format := range []string{"new", "compat"} {
		must.Eq(t, want, listed(t, With(ldconfig("-c", format), files)))
	}
}

func TestDamagedCacheStillGivesTheLibraries(t *testing.T) {
	whole := With(nil, []string{"/a/liba.so.1", "/a/libb.so.1", "/a/libd.so.1"})
	random := rand.New(rand.NewPCG(1, 2))
	for range 5000 {
		damaged := slices.Clone(whole[:random.IntN(len(whole))+1])
		damaged[random.IntN(len(damaged))] = byte(random.Int())
		if random.IntN(4) == 0 {
			damaged = append([]byte(oldMagic+"\x00"), damaged...)
		}
		must.True(t, slices.ContainsFunc(parse(With(damaged, []string{"/b/libcuda.so.1"})), func(e entry) bool { return string(e.path) == "/b/libcuda.so.1" }))
	}
}
