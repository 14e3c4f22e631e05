// Package driverlibs finds the NVIDIA driver's libraries beside NVML, and gives them to a sandbox.
package driverlibs

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/NVIDIA/go-nvml/pkg/dl"

	"github.com/gpushare/gpushare/internal/limiter"
	"github.com/gpushare/gpushare/internal/sandbox"
)

// CUDA is the library without which no program can use a card.
const CUDA = "libcuda.so.1"

// Where a task finds the files.
const (
	libDir = "/.gpushare/nvidia/lib"
	binDir = "/.gpushare/nvidia/bin"
)

var (
	// driverLibrary leaves out all else in the folder, such as the host's libc and CUDA's runtime.
	driverLibrary = regexp.MustCompile(`^lib(cuda|cudadebugger|nvcuvid|nvoptix|nvidia-[\w-]+)\.so[.\d]*$`)
	// systemFolder matches what a task without an image sees of the host anyway.
	systemFolder = regexp.MustCompile(`^/(usr|lib|lib64)(/|$)`)
)

// Files are the NVIDIA driver's, as they are on disk now.
type Files struct {
	// Dir is where NVML is.
	Dir string
	// libraries has the file for each name that a program may ask for.
	libraries map[string]string
	smi       string
	// standard is true if the host's programs find the libraries with no help.
	standard bool
}

// Find looks beside nvmlLibrary, which is a path or a name for the loader to
// look up. running is the version of the NVIDIA driver that the kernel has loaded.
func Find(nvmlLibrary, running string) (Files, error) {
	link, err := locate(nvmlLibrary)
	if err != nil {
		return Files{}, err
	}
	f := Files{Dir: filepath.Dir(link), libraries: map[string]string{}}
	dirs := []string{f.Dir}
	// On Debian the link leads to another folder, and both have libraries.
	if file, err := filepath.EvalSymlinks(link); err == nil && filepath.Dir(file) != f.Dir {
		dirs = append(dirs, filepath.Dir(file))
	}
	for _, dir := range dirs {
		if err := f.add(dir, running); err != nil {
			return Files{}, fmt.Errorf("listing the NVIDIA driver's libraries: %w", err)
		}
	}
	f.standard = !strings.Contains(nvmlLibrary, "/") && !onLibraryPath(f.Dir) &&
		!slices.ContainsFunc(dirs, func(dir string) bool { return !systemFolder.MatchString(dir) })
	return f, nil
}

// locate asks the loader, which alone knows all of LD_LIBRARY_PATH, ld.so.conf and its own defaults.
func locate(library string) (string, error) {
	if strings.Contains(library, "/") {
		return filepath.Abs(library)
	}
	file := dl.New(library, dl.RTLD_LAZY|dl.RTLD_LOCAL)
	if err := file.Open(); err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	return file.Path()
}

func onLibraryPath(dir string) bool {
	return slices.ContainsFunc(filepath.SplitList(os.Getenv("LD_LIBRARY_PATH")), func(entry string) bool {
		absolute, _ := filepath.Abs(entry)
		return absolute == dir
	})
}

// add takes from dir what has not been found yet.
func (f *Files) add(dir, running string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		name := entry.Name()
		if !driverLibrary.MatchString(name) || f.libraries[name] != "" {
			continue
		}
		file := regularFile(filepath.Join(dir, name))
		if file == "" {
			continue
		}
		// An upgrade moves the links to files that work only after a reboot. The old ones may still be there.
		if stem, _, _ := strings.Cut(filepath.Base(file), ".so"); filepath.Base(file) != name {
			file = cmp.Or(regularFile(filepath.Join(filepath.Dir(file), stem+".so."+running)), file)
		}
		f.libraries[name] = file
	}
	for _, bin := range []string{".", "../bin", "../../bin"} {
		f.smi = cmp.Or(f.smi, regularFile(filepath.Join(dir, bin, "nvidia-smi")))
	}
	return nil
}

// regularFile follows links, and returns "" unless they end at a file.
func regularFile(link string) string {
	file, _ := filepath.EvalSymlinks(link)
	if info, err := os.Stat(file); err != nil || !info.Mode().IsRegular() {
		return ""
	}
	return file
}

// CUDA is the file of that library, or empty.
func (f Files) CUDA() string { return f.libraries[CUDA] }

// Missing is an error unless CUDA is among the files.
func (f Files) Missing() error {
	if f.libraries[CUDA] == "" {
		return fmt.Errorf("%s is not beside NVML in %s", CUDA, f.Dir)
	}
	return nil
}

// Give mounts the files one by one, so a running task keeps them through an
// upgrade. They come last in env's search paths: a job's own choice wins.
func (f Files) Give(l *sandbox.Launch, env map[string]string) {
	give := func(variable, dir string, files map[string]string) {
		for _, name := range slices.Sorted(maps.Keys(files)) {
			l.Mounts = append(l.Mounts, sandbox.Mount{Source: files[name], Target: path.Join(dir, name), ReadOnly: true})
		}
		// An empty entry would stand for the working directory.
		env[variable] = strings.TrimLeft(env[variable]+":"+dir, ":")
	}
	for name, file := range f.libraries {
		if limiter.LibraryName.MatchString(name) && !slices.Contains(l.Fronted, file) {
			l.Fronted = append(l.Fronted, file)
		}
	}
	// Left alone, a host program keeps the host's own order of libraries.
	if len(f.libraries) > 0 && (l.Image != "" || !f.standard) {
		libraries := maps.Clone(f.libraries)
		// Programs link with `-lcuda`, or load this name, and some packages of the NVIDIA driver leave it out.
		if libraries[CUDA] != "" {
			libraries["libcuda.so"] = libraries[CUDA]
		}
		give("LD_LIBRARY_PATH", libDir, libraries)
		give("LIBRARY_PATH", libDir, nil)
		for _, name := range slices.Sorted(maps.Keys(libraries)) {
			l.Libraries = append(l.Libraries, path.Join(libDir, name))
		}
	}
	if f.smi != "" {
		give("PATH", binDir, map[string]string{"nvidia-smi": f.smi})
	}
}
