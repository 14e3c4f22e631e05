// Getnomad installs one release of Nomad from HashiCorp, checked against the
// release's SHA256SUMS. It is in Go so that make needs neither curl nor unzip.
//
// Usage: getnomad VERSION FILE
package main

import (
	"archive/zip"
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"log"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/google/renameio/v2"
)

const releases = "https://releases.hashicorp.com/nomad"

func main() {
	log.SetFlags(0)
	if len(os.Args) != 3 {
		log.Fatal("usage: getnomad VERSION FILE")
	}
	if err := install(releases, os.Args[1], os.Args[2]); err != nil {
		log.Fatalf("Cannot install Nomad: %v\nPut a nomad program on PATH and run make again.", err)
	}
}

func install(site, version, file string) error {
	name := fmt.Sprintf("nomad_%s_linux_%s.zip", version, runtime.GOARCH)
	sums, err := download(fmt.Sprintf("%s/%s/nomad_%[2]s_SHA256SUMS", site, version))
	if err != nil {
		return err
	}
	archive, err := download(fmt.Sprintf("%s/%s/%s", site, version, name))
	if err != nil {
		return err
	}
	sum := sha256.Sum256(archive)
	if !slices.Contains(strings.Split(string(sums), "\n"), fmt.Sprintf("%x  %s", sum, name)) {
		return fmt.Errorf("%s has checksum %x, which the release's SHA256SUMS does not list for it", name, sum)
	}

	files, err := zip.NewReader(bytes.NewReader(archive), int64(len(archive)))
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	program, err := fs.ReadFile(files, "nomad")
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	if err := os.MkdirAll(filepath.Dir(file), 0o755); err != nil {
		return err
	}
	return renameio.WriteFile(file, program, 0o755)
}

func download(url string) ([]byte, error) {
	client := http.Client{Timeout: 15 * time.Minute}
	reply, err := client.Get(url)
	if err != nil {
		return nil, err
	}
	defer func() { _ = reply.Body.Close() }()
	if reply.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s: %s", url, reply.Status)
	}
	return io.ReadAll(reply.Body)
}
