package main

import (
	"archive/zip"
	"bytes"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"
	"testing/fstest"

	"github.com/shoenig/test/must"
)

const zipName = "nomad_1.2.3_linux_" + runtime.GOARCH + ".zip"

func release(t *testing.T, says string) []byte {
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	must.NoError(t, w.AddFS(fstest.MapFS{"nomad": {Data: []byte("#!/bin/sh\necho " + says)}}))
	must.NoError(t, w.Close())
	return archive.Bytes()
}

func sumLine(archive []byte, name string) string {
	return fmt.Sprintf("%x  %s\n", sha256.Sum256(archive), name)
}

// standIn serves release 1.2.3 in the layout of HashiCorp's site.
func standIn(t *testing.T, archive []byte, sums string) string {
	site := httptest.NewServer(http.FileServerFS(fstest.MapFS{
		"1.2.3/" + zipName:             {Data: archive},
		"1.2.3/nomad_1.2.3_SHA256SUMS": {Data: []byte(sums)},
	}))
	t.Cleanup(site.Close)
	return site.URL
}

func TestReleaseWithTheRightChecksumIsInstalled(t *testing.T) {
	archive := release(t, "genuine")
	site := standIn(t, archive, sumLine(nil, "nomad_1.2.3_darwin_arm64.zip")+sumLine(archive, zipName))
	file := filepath.Join(t.TempDir(), "bin", "nomad")

	must.NoError(t, install(site, "1.2.3", file))
	output, err := exec.Command(file).Output()
	must.NoError(t, err)
	must.Eq(t, "genuine\n", string(output))
}

func TestDoubtfulReleaseIsNotInstalled(t *testing.T) {
	archive := release(t, "altered")
	for name, c := range map[string]struct{ version, sums, want string }{
		"wrong checksum":          {"1.2.3", sumLine(release(t, "genuine"), zipName), "checksum"},
		"another file's checksum": {"1.2.3", sumLine(archive, "other.zip"), "checksum"},
		"no checksums":            {"1.2.3", "", "checksum"},
		"no such version":         {"9.9.9", sumLine(archive, zipName), "404"},
	} {
		t.Run(name, func(t *testing.T) {
			file := filepath.Join(t.TempDir(), "nomad")
			must.ErrorContains(t, install(standIn(t, archive, c.sums), c.version, file), c.want)
			must.FileNotExists(t, file)
		})
	}
}
