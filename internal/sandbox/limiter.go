package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/ldcache"
	"github.com/gpushare/gpushare/internal/limiter"
)

// This file puts a front over each copy of NVIDIA's libraries that a task can
// see. Whichever name and whichever copy a program loads, it then gets a front on that copy.

// limiterDir is where a task finds the limiter's files, and NVIDIA's libraries under other names.
const limiterDir = "/.gpushare/limiter"

// openLimiter comes before all other mounts are staged.
func (a *attempt) openLimiter() (err error) {
	if a.Limiter == nil {
		return nil
	}
	if err := os.Mkdir(a.limiterFolder(), 0o755); err != nil {
		return err
	}
	if a.limiter, err = limiter.Open(a.limiterFolder(), *a.Limiter); err != nil {
		return err
	}
	a.fronts = map[string]string{}
	files := a.Fronted
	if a.Image == "" {
		files = slices.Concat(files, compatLibraries("/"))
	}
	for _, file := range files {
		if _, err := a.frontOn(file); err != nil {
			return err
		}
	}
	return nil
}

func (a *attempt) limiterFolder() string { return filepath.Join(a.dir, "limiter") }

// compatLibraries finds the builds of libcuda that let a newer CUDA run on an older NVIDIA driver.
func compatLibraries(root string) (files []string) {
	const most = 8
	for _, pattern := range []string{"cuda*/compat/libcuda.so*", "cuda*/compat/*/libcuda.so*"} {
		matches, _ := fs.Glob(inRoot(root), "usr/local/"+pattern) // the patterns are well formed
		for _, match := range matches {
			file, _ := securejoin.SecureJoin(root, match)
			if info, err := os.Lstat(file); err == nil && info.Mode().IsRegular() && !slices.Contains(files, file) && len(files) < most {
				files = append(files, file)
			}
		}
	}
	return files
}

// UsesMusl reports whether an image's programs run on musl alone.
func UsesMusl(image string) bool {
	has := func(pattern string) bool {
		matches, _ := fs.Glob(inRoot(image), pattern) // the patterns are well formed
		return len(matches) > 0
	}
	// Alpine's gcompat has a file with the name of glibc's loader, but glibc itself is in a folder of its own.
	return has("lib/ld-musl-*") && !has("lib/*-linux-gnu/libc.so.6*") && !has("usr/lib64/libc.so.6*") && !has("usr/glibc*/lib/libc.so.6*")
}

// inRoot is a folder's files, with links followed as a task in it would follow them.
type inRoot string

func (root inRoot) Open(name string) (fs.File, error) {
	file, err := securejoin.SecureJoin(string(root), name)
	if err != nil {
		return nil, err
	}
	// A pattern opens only folders. An image may have a pipe in the place of one.
	return os.OpenFile(file, os.O_RDONLY|unix.O_DIRECTORY, 0)
}

// frontOn returns the file to mount in the place of this one: its front, or itself if it needs none.
func (a *attempt) frontOn(file string) (string, error) {
	if front, made := a.fronts[file]; made {
		return front, nil
	}
	library, err := os.Open(file)
	if err != nil {
		return "", err
	}
	defer closeAll(library)
	// No search for libcuda.so* must find it.
	name := fmt.Sprint("nvidia-", len(a.fronts))
	content, err := a.Limiter.Front(library, path.Join(limiterDir, name), limiterDir)
	if errors.Is(err, limiter.ErrNotNVIDIAs) {
		return file, nil
	} else if err != nil {
		return "", err
	}
	front, renamed := filepath.Join(a.dir, "front-on-"+name), filepath.Join(a.limiterFolder(), name)
	a.fronts[file] = front
	return front, errors.Join(os.WriteFile(front, content, 0o755), os.WriteFile(renamed, nil, 0o644), unix.Mount(pinned(library), renamed, "", unix.MS_BIND, ""))
}

// mountFronts adds the limiter to a spec that has all its other mounts. stageHost has covered the host's files.
func (a *attempt) mountFronts(spec *specs.Spec) (err error) {
	if a.limiter == nil {
		return nil
	}
	for i, m := range spec.Mounts {
		// Those of a CDI spec.
		if limiter.LibraryName.MatchString(filepath.Base(m.Source)) {
			if spec.Mounts[i].Source, err = a.frontOn(m.Source); err != nil {
				return err
			}
		}
	}
	var mounts []specs.Mount
	if a.Image != "" {
		for _, file := range compatLibraries(a.rootfs()) {
			front, err := a.frontOn(file)
			if err != nil {
				return err
			}
			mounts = append(mounts, bind(Mount{Source: front, Target: strings.TrimPrefix(file, a.rootfs()), ReadOnly: true}))
		}
	}
	// These come first, so that a job's own mount over an image's folder hides them as it hides the files.
	spec.Mounts = slices.Concat(mounts, spec.Mounts, []specs.Mount{
		bind(Mount{Source: a.limiterFolder(), Target: limiterDir, ReadOnly: true}),
		bind(Mount{Source: filepath.Join(a.limiterFolder(), limiter.TallyName), Target: path.Join(limiterDir, limiter.TallyName)}),
	})
	return nil
}

// linkerCache lists the task's Libraries in its linker cache.
func (a *attempt) linkerCache() ([]Mount, error) {
	// An image that resumes has them listed already, perhaps beside libraries that it has installed since.
	if len(a.Libraries) == 0 || a.Image != "" && a.inherited != nil && slices.Equal(a.inherited.libraries, a.Libraries) {
		return nil, nil
	}
	cache := ldcache.With([]byte(readEtc(a.Image, path.Base(ldcache.Path))), a.Libraries)
	if a.Image == "" {
		if _, err := os.Lstat(ldcache.Path); err != nil {
			return nil, nil // the host's /etc is read-only, so there is nothing to mount it on
		}
		m := Mount{Source: filepath.Join(a.dir, "ld.so.cache"), Target: ldcache.Path, ReadOnly: true}
		return []Mount{m}, os.WriteFile(m.Source, cache, 0o644)
	}
	// An image gets files and not mounts, as its own ldconfig must be able to replace the cache.
	return nil, cmp.Or(a.writeInImage(ldcache.Path, cache), a.writeInImage("/etc/ld.so.conf.d/000-gpushare.conf", []byte(path.Dir(a.Libraries[0])+"\n")))
}

// writeInImage is for before the start, while no task can change the layer.
func (a *attempt) writeInImage(name string, content []byte) error {
	folder, err := securejoin.SecureJoin(a.rootfs(), path.Dir(name))
	if err != nil {
		return err
	}
	file := filepath.Join(folder, path.Base(name))
	if err := cmp.Or(os.MkdirAll(folder, 0o755), os.RemoveAll(file)); err != nil {
		return err
	}
	if err := os.WriteFile(file, content, 0o644); err != nil || !a.User.IsRootInside() {
		return err
	}
	for ; file != a.rootfs() && err == nil; file = filepath.Dir(file) {
		err = os.Lchown(file, a.User.UID, a.User.GID)
	}
	return err
}
