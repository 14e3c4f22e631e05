package limiter

import (
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"sync"
	"syscall"
)

//go:embed all:built
var embedded embed.FS

// built has what scripts/limiter.sh compiled from c/. It is empty after a plain `go build`.
var built, _ = fs.Sub(embedded, "built") // the name is valid

// ErrNotBuilt is for a binary that make did not build.
var ErrNotBuilt = errors.New("this gpushare was built without the limiter: build it with `make build`")

func builtFile(folder fs.FS, name, arch string) ([]byte, error) {
	file, err := fs.ReadFile(folder, name+"-"+arch)
	if err != nil {
		return nil, ErrNotBuilt
	}
	return file, nil
}

// Build differs between binaries whose fronts differ.
var Build = sync.OnceValue(func() string {
	cuda, _ := builtFile(built, "libcuda", runtime.GOARCH)
	nvml, _ := builtFile(built, "libnvidia-ml", runtime.GOARCH)
	return fmt.Sprintf("%.8x", sha256.Sum256(append(cuda, nvml...)))
})

// WriteProbe writes the program of c/probe.c, for any user to run.
func WriteProbe(path string) error {
	program, err := builtFile(built, "probe", runtime.GOARCH)
	if err != nil {
		return err
	}
	// A child forked now would hold the file open for writing, and running it would fail.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	return errors.Join(os.WriteFile(path, program, 0o755), os.Chmod(path, 0o755))
}
