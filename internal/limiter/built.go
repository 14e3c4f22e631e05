package limiter

import (
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"syscall"
)

// built has what scripts/limiter.sh compiled from c/. It is empty after a plain `go build`.
//
//go:embed all:built
var built embed.FS

// ErrNotBuilt is for a binary that make did not build.
var ErrNotBuilt = errors.New("this gpushare was built without the limiter: build it with `make build`")

func builtFile(name string) ([]byte, error) {
	file, err := built.ReadFile("built/" + name + "-" + runtime.GOARCH)
	if err != nil {
		return nil, ErrNotBuilt
	}
	return file, nil
}

// Build differs between binaries whose fronts differ.
var Build = sync.OnceValue(func() string {
	cuda, _ := builtFile("libcuda")
	nvml, _ := builtFile("libnvidia-ml")
	return fmt.Sprintf("%.8x", sha256.Sum256(append(cuda, nvml...)))
})

// WriteProbe writes the program of c/probe.c, for any user to run.
func WriteProbe(path string) error {
	program, err := builtFile("probe")
	if err != nil {
		return err
	}
	// A child forked now would hold the file open for writing, and running it would fail.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	return errors.Join(os.WriteFile(path, program, 0o755), os.Chmod(path, 0o755))
}
