package limiter

import (
	"bytes"
	"debug/elf"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

const toyPrints = "0 2, 400 of 1000, 0, 42\n"

func toyLibrary(t *testing.T, cc ...string) (path string, content []byte) {
	t.Helper()
	path = filepath.Join(t.TempDir(), "toy")
	run(t, append(cc, "-Wall", "-Wextra", "-Werror", "-DLIBRARY", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1,-Bsymbolic,--no-as-needed", "-o", path, "testdata/toy.c", "-ldl", "-lpthread")...)
	content, err := os.ReadFile(path)
	must.NoError(t, err)
	return path, content
}

// linkToy returns a folder with a front on the toy library, and a program that is linked against the front.
func linkToy(t *testing.T, makeFront func(library []byte, realPath, sharedPath string) []byte, cc ...string) (dir string) {
	t.Helper()
	l, dir := open(t, testTerms)
	t.Cleanup(func() { l.Close() })
	path, library := toyLibrary(t, cc...)
	// A test's folders can have longer paths than a front takes.
	must.NoError(t, os.Symlink(path, filepath.Join(dir, "real")))
	must.NoError(t, os.WriteFile(filepath.Join(dir, "libcuda.so.1"), makeFront(library, "./real", "."), 0o644))
	must.NoError(t, os.Symlink("libcuda.so.1", filepath.Join(dir, "libcuda.so")))
	source, err := filepath.Abs("testdata/toy.c")
	must.NoError(t, err)
	run(t, slices.Concat([]string{"env", "-C", dir}, cc, []string{"-o", "program", source, "-L.", "-lcuda"})...)
	return dir
}

func TestProgramsLinkAgainstAFrontWithEachLinker(t *testing.T) {
	for _, linker := range []string{"bfd", "gold"} {
		if _, err := exec.LookPath("ld." + linker); err != nil {
			testenv.Missing(t, "ld."+linker)
		}
		dir := linkToy(t, func(library []byte, realPath, sharedPath string) []byte {
			front, err := testTerms.Front(bytes.NewReader(library), realPath, sharedPath)
			must.NoError(t, err)
			return front
		}, "cc", "-fuse-ld="+linker)
		must.Eq(t, toyPrints, run(t, "env", "-C", dir, "LD_LIBRARY_PATH=.", "./program"))
	}
}

func TestFrontHasTheLibrarysExportsAndItsNoteForTheToolkit(t *testing.T) {
	_, library := toyLibrary(t, "cc")
	front, err := testTerms.Front(bytes.NewReader(library), "/real", "/shared")
	must.NoError(t, err)
	describe := func(content []byte) (names []string, note string) {
		file, err := elf.NewFile(bytes.NewReader(content))
		must.NoError(t, err)
		symbols, err := file.DynamicSymbols()
		must.NoError(t, err)
		for _, s := range symbols {
			if s.Section != elf.SHN_UNDEF {
				names = append(names, s.Name)
			}
		}
		data, err := file.Section(compatNote).Data()
		must.NoError(t, err)
		return slices.Sorted(slices.Values(names)), string(data)
	}
	wanted, _ := describe(library)
	names, note := describe(front)
	must.Eq(t, wanted, names)
	must.Eq(t, "the toolkit's", note)
}

func TestDamagedLibraryGetsAFrontOrNone(t *testing.T) {
	_, library := toyLibrary(t, "cc")
	random, fronts := rand.New(rand.NewPCG(1, 2)), 0
	for range 2000 {
		damaged := slices.Clone(library[:len(library)-random.IntN(2)*random.IntN(len(library))])
		for range 20 {
			// The headers are at the two ends.
			at := random.IntN(min(2000, len(damaged)))
			damaged[[]int{at, len(damaged) - 1 - at}[random.IntN(2)]] = byte(random.Int())
		}
		if front, err := testTerms.Front(bytes.NewReader(damaged), "/real", "/shared"); err == nil {
			fronts++
			must.Less(t, 4<<20, len(front))
		} else {
			must.ErrorIs(t, err, ErrNotNVIDIAs)
		}
	}
	must.Positive(t, fronts)
}

func TestFrontsLoadUnderGlibc217OnEachArchitecture(t *testing.T) {
	sysroots := os.Getenv("GPUSHARE_TEST_OLD_GLIBC")
	for arch, c := range map[string]struct{ cpu, loader string }{"amd64": {"x86_64", "ld-linux-x86-64.so.2"}, "arm64": {"aarch64", "ld-linux-aarch64.so.1"}} {
		t.Run(arch, func(t *testing.T) {
			cc, emulator := c.cpu+"-linux-gnu-gcc", []string{"qemu-" + c.cpu}
			for _, tool := range []string{cc, emulator[0]} {
				if _, err := exec.LookPath(tool); err != nil || sysroots == "" {
					testenv.Missing(t, tool+", and conda-forge's sysroots in GPUSHARE_TEST_OLD_GLIBC")
				}
			}
			if arch == runtime.GOARCH {
				emulator = nil
			}
			// The fronts are compiled against this machine's glibc, as a release's are.
			fronts, sysroot := t.TempDir(), filepath.Join(sysroots, c.cpu+"-conda-linux-gnu", "sysroot")
			run(t, "env", "CC="+cc, "../../scripts/limiter.sh", arch, fronts)
			libraries := sysroot + "/lib64:" + sysroot + "/usr/lib64"
			dir := linkToy(t, func(library []byte, realPath, sharedPath string) []byte {
				front, err := Terms{TakesTurns: true}.frontFrom(os.DirFS(fronts), arch, bytes.NewReader(library), realPath, sharedPath)
				must.NoError(t, err)
				return front
			}, cc, "--sysroot", sysroot, "-B", sysroot+"/usr/lib64", "-Wl,-rpath-link,"+libraries)
			// The NVML front binds all its symbols as it loads, which shows that this glibc has them.
			nvml, err := os.ReadFile(filepath.Join(fronts, "libnvidia-ml-"+arch))
			must.NoError(t, err)
			nvml, err = fillIn(nvml, "./real", ".")
			must.NoError(t, err)
			must.NoError(t, os.WriteFile(filepath.Join(dir, "nvml"), nvml, 0o644))
			preload := []string{"LD_PRELOAD=./libcuda.so.1:./nvml"}
			if emulator != nil {
				preload = append(emulator, "-E", preload[0])
			}
			must.Eq(t, toyPrints, run(t, slices.Concat([]string{"env", "-C", dir}, preload, []string{sysroot + "/lib64/" + c.loader, "--library-path", ".:" + libraries, "./program"})...))
		})
	}
}
