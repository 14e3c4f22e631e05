package main

import (
	"archive/tar"
	"bytes"
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/gpushare/gpushare/internal/sandbox"
)

func (s *session) image(ctx context.Context) (string, error) {
	// Only the image has a /workload.
	err := s.inImage(ctx, "/workload", s.steps("stamp ran"))
	return "a program ran from an archive made on the spot, with a share of the card", err
}

func (s *session) imageWithCDI(ctx context.Context) (string, error) {
	status, err := s.node.Control.Status()
	if err != nil {
		return "", err
	}
	if _, found := sandbox.FindCDI(status.Setup.CDISpecDirs, []string{s.cards[0].UUID}); !found {
		return "", skipped(fmt.Sprintf("no CDI spec in %s names the card's UUID; `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml` makes one", status.Setup.CDISpecDirs))
	}
	steps := s.steps("use %dMiB stamp ran", s.share()/2)
	if s.simulated {
		steps = append([]string{"await", simulatedLibrary}, steps...)
	}
	return "the card worked in an image that has no NVIDIA library of its own", s.inImage(ctx, s.workload, steps)
}

// simulatedLibrary is where the simulated card's CDI spec mounts a file, as a real one does libcuda.
const simulatedLibrary = "/usr/lib/from-cdi"

func writeSimulatedCDI(dir, uuid string) error {
	path := filepath.Join(dir, "nvidia.json")
	return os.WriteFile(path, fmt.Appendf(nil, `{"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [{"name": %q, "containerEdits":
		{"mounts": [{"hostPath": %q, "containerPath": %q, "options": ["ro", "bind"]}]}}]}`, uuid, path, simulatedLibrary), 0o644)
}

// inImage requires the command to stamp "ran" and succeed. Nomad fetches the archive from loopback, as an artifact.
func (s *session) inImage(ctx context.Context, command string, args []string) error {
	archive := s.signal() + ".tar"
	if err := s.writeImage(ctx, archive); err != nil {
		return fmt.Errorf("making the image: %w", err)
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { http.ServeFile(w, r, archive) }))
	defer server.Close()
	j := s.job("", command, args...)
	j.Config += `image = "docker-archive:local/image.tar"`
	j.Task += fmt.Sprintf("artifact {\nsource = \"%s/image\"\ndestination = \"local/image.tar\"\nmode = \"file\"\n}\n", server.URL)
	job, err := s.submit(ctx, j)
	if err != nil {
		return err
	}
	if _, err := job.Succeeded(ctx); err != nil {
		return err
	}
	_, err = job.Said(ctx, "ran", 1)
	return err
}

func (s *session) writeImage(ctx context.Context, archive string) error {
	libraries, err := cLibrary(ctx, s.workload)
	if err != nil {
		return err
	}
	// NVIDIA's CDI hook runs ldconfig only in an image that has a cache to update.
	files := map[string]string{"/workload": s.workload}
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
