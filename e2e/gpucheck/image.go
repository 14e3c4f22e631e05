package main

import (
	"archive/tar"
	"bytes"
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"tags.cncf.io/container-device-interface/pkg/cdi"

	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// cudaSteps are cudahog's, on the simulated card too.
var cudaSteps = []string{"count", "need", "plain", "128MiB", "kernel", "stamp", "ran"}

const cudaDone = "CUDA allocated, and compiled and ran a kernel"

func (s *session) driverLibraries(ctx context.Context) (string, error) {
	return "with no LD_LIBRARY_PATH in the job, " + cudaDone, s.runs(ctx, s.bareJob("", s.cudahog, cudaSteps...))
}

func (s *session) image(ctx context.Context) (string, error) {
	return "a program ran from an archive made on the spot, with a share of the card", s.inImage(ctx, "stamp", "ran")
}

func (s *session) imageWithCUDA(ctx context.Context) (string, error) {
	return "in an image with only libc, and with no CDI spec, " + cudaDone, s.inImage(ctx, cudaSteps...)
}

func (s *session) imageWithCDI(ctx context.Context) (string, error) {
	defer func() { _ = os.RemoveAll(s.cdiDir()) }()
	steps, done := cudaSteps, cudaDone
	if s.simulated {
		// The only thing that this spec brings.
		steps, done = []string{"await", simulatedLibrary, "stamp", "ran"}, "its mount was there"
	}
	if err := s.showCDISpecs(); err != nil {
		return "", err
	}
	if _, found := sandbox.FindCDI([]string{s.cdiDir()}, []string{s.cards[0].UUID}); !found {
		return "", skipped(fmt.Sprintf("no CDI spec in %s names the card's UUID; `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml` makes one", cdi.DefaultSpecDirs))
	}
	return "in an image with only libc, and with the node's CDI spec, " + done, s.inImage(ctx, steps...)
}

// showCDISpecs links the machine's specs into the agent's folder.
func (s *session) showCDISpecs() error {
	if err := os.Mkdir(s.cdiDir(), 0o755); err != nil {
		return err
	}
	if s.simulated {
		return writeSimulatedCDI(s.cdiDir(), s.cards[0].UUID)
	}
	// A later folder's spec wins, as it does for CDI.
	for _, dir := range slices.Backward(cdi.DefaultSpecDirs) {
		specs, _ := os.ReadDir(dir) // most machines have neither folder
		for _, spec := range specs {
			if err := os.Symlink(filepath.Join(dir, spec.Name()), filepath.Join(s.cdiDir(), spec.Name())); err != nil && !errors.Is(err, fs.ErrExist) {
				return err
			}
		}
	}
	return nil
}

// simulatedLibrary is where the simulated card's CDI spec mounts a file, as a real one does libcuda.
const simulatedLibrary = "/usr/lib/from-cdi"

func writeSimulatedCDI(dir, uuid string) error {
	path := filepath.Join(dir, "nvidia.json")
	return os.WriteFile(path, fmt.Appendf(nil, `{"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [{"name": %q, "containerEdits":
		{"mounts": [{"hostPath": %q, "containerPath": %q, "options": ["ro", "bind"]}]}}]}`, uuid, path, simulatedLibrary), 0o644)
}

// inImage runs cudahog from an image. Nomad fetches the archive from loopback, as an artifact.
func (s *session) inImage(ctx context.Context, steps ...string) error {
	archive := s.signal() + ".tar"
	if err := s.writeImage(ctx, archive); err != nil {
		return fmt.Errorf("making the image: %w", err)
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { http.ServeFile(w, r, archive) }))
	defer server.Close()
	// Only the image has a /workload.
	j := s.bareJob("", "/workload", steps...)
	j.Config += `image = "docker-archive:local/image.tar"`
	j.Task += fmt.Sprintf("artifact {\nsource = \"%s/image\"\ndestination = \"local/image.tar\"\nmode = \"file\"\n}\n", server.URL)
	return s.runs(ctx, j)
}

// runs requires the job to stamp "ran" and succeed, on the libraries that it was meant to get.
func (s *session) runs(ctx context.Context, j rig.Job) error {
	job, err := s.submit(ctx, j)
	if err != nil {
		return err
	}
	allocs, err := job.Succeeded(ctx)
	if err != nil {
		return err
	}
	if passedOver := allocs[0].Messages("Not using CDI"); len(passedOver) > 0 {
		return errors.New(passedOver[0])
	}
	_, err = job.Said(ctx, "ran", 1)
	return err
}

func (s *session) writeImage(ctx context.Context, archive string) error {
	libraries, err := cLibrary(ctx, s.cudahog)
	if err != nil {
		return err
	}
	// NVIDIA's CDI hook runs ldconfig only in an image that has a cache to update.
	files := map[string]string{"/workload": s.cudahog}
	for _, path := range append(libraries, "/etc/ld.so.cache") {
		if _, err := os.Stat(path); err == nil {
			files[path] = path
		}
	}
	layer, err := tarOf(files)
	if err != nil {
		return err
	}
	img, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"}})
	if err != nil {
		return err
	}
	if img, err = mutate.AppendLayers(img, static.NewLayer(layer, types.DockerUncompressedLayer)); err != nil {
		return err
	}
	return tarball.WriteToFile(archive, name.MustParseReference("gpu-check:local"), img)
}

// tarOf packs the host's files, each under its key, for anyone to read and run.
func tarOf(files map[string]string) ([]byte, error) {
	var packed bytes.Buffer
	w := tar.NewWriter(&packed)
	for inImage, onHost := range files {
		body, err := os.ReadFile(onHost)
		if err != nil {
			return nil, err
		}
		if err := w.WriteHeader(&tar.Header{Name: inImage[1:], Mode: 0o755, Size: int64(len(body))}); err != nil {
			return nil, err
		}
		if _, err := w.Write(body); err != nil {
			return nil, err
		}
	}
	err := w.Close()
	return packed.Bytes(), err
}

var lddPath = regexp.MustCompile(`(/\S+) \(0x`)

// cLibrary lists the parts of the host's libc that the program and libcuda may need.
func cLibrary(ctx context.Context, program string) (paths []string, err error) {
	file, err := elf.Open(program)
	if err != nil {
		return nil, err
	}
	needed, err := file.ImportedLibraries()
	if err := errors.Join(err, file.Close()); err != nil || len(needed) == 0 {
		return nil, err
	}
	listing, err := exec.CommandContext(ctx, "ldd", program).Output()
	if err != nil {
		return nil, fmt.Errorf("ldd: %w", err)
	}
	for _, match := range lddPath.FindAllStringSubmatch(string(listing), -1) {
		paths = append(paths, match[1])
		if filepath.Base(match[1]) == "libc.so.6" {
			for _, part := range []string{"libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"} {
				paths = append(paths, filepath.Join(filepath.Dir(match[1]), part))
			}
		}
	}
	return paths, nil
}
