// Package imagetest builds small images and serves them from a registry on loopback.
package imagetest

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"encoding/json"
	"io"
	"maps"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/klauspost/compress/zstd"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

// Entry is one member of a layer. Its Size is taken from Body.
type Entry struct {
	tar.Header
	Body []byte
}

// Layer is a tar file's members in order. Parent folders may be left out.
type Layer []Entry

// File is a regular file that anyone may read and run.
func File(name, body string) Entry {
	return Entry{tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o755}, []byte(body)}
}

// Dir is a folder that anyone may read.
func Dir(name string) Entry {
	return Entry{Header: tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: 0o755}}
}

// Symlink is a symbolic link.
func Symlink(name, target string) Entry {
	return Entry{Header: tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target, Mode: 0o777}}
}

// Link is a hard link.
func Link(name, target string) Entry {
	return Entry{Header: tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: target, Mode: 0o755}}
}

// Files is a layer of regular files, from names to contents.
func Files(files map[string]string) Layer {
	var layer Layer
	for _, name := range slices.Sorted(maps.Keys(files)) {
		layer = append(layer, File(name, files[name]))
	}
	return layer
}

// HostFile copies a file of this machine into the image under name.
func HostFile(t testing.TB, name, hostPath string) Entry {
	t.Helper()
	body, err := os.ReadFile(hostPath)
	must.NoError(t, err)
	return File(name, string(body))
}

// HostTree copies a folder of this machine into the image under name. Symlinks
// to files become copies, so that none dangles; other symlinks are left out.
func HostTree(t testing.TB, name, hostDir string) Layer {
	t.Helper()
	entries, err := os.ReadDir(hostDir)
	must.NoError(t, err)
	layer := Layer{Dir(name)}
	for _, entry := range entries {
		inImage, onHost := name+"/"+entry.Name(), hostDir+"/"+entry.Name()
		if entry.IsDir() {
			layer = append(layer, HostTree(t, inImage, onHost)...)
		} else if info, err := os.Stat(onHost); err == nil && info.Mode().IsRegular() {
			layer = append(layer, HostFile(t, inImage, onHost))
		}
	}
	return layer
}

// Tar returns the layer as a plain tar file.
func (l Layer) Tar(t testing.TB) []byte {
	t.Helper()
	var buf bytes.Buffer
	tw := tar.NewWriter(&buf)
	for _, entry := range l {
		entry.Size = int64(len(entry.Body))
		must.NoError(t, tw.WriteHeader(&entry.Header))
		_, err := tw.Write(entry.Body)
		must.NoError(t, err)
	}
	must.NoError(t, tw.Close())
	return buf.Bytes()
}

// Image is what to build.
type Image struct {
	Layers []Layer
	Config v1.Config
	// Platform, such as "linux/arm64/v8", defaults to this machine's.
	Platform string
	// LayerType chooses the compression. The default is types.OCILayer, which is gzip.
	LayerType types.MediaType
	// Names are what an archive calls it.
	Names []string
}

// New is an image for this machine with an empty config.
func New(layers ...Layer) Image { return Image{Layers: layers} }

// Digest returns the SHA-256 digest of data.
func Digest(t testing.TB, data []byte) v1.Hash {
	t.Helper()
	digest, _, err := v1.SHA256(bytes.NewReader(data))
	must.NoError(t, err)
	return digest
}

// Compress encodes data as a layer of the given type is encoded, or with the real "xz" or "bzip2".
func Compress(t testing.TB, kind types.MediaType, data []byte) []byte {
	t.Helper()
	var buf bytes.Buffer
	var w io.WriteCloser
	var err error
	switch {
	case strings.HasSuffix(string(kind), "gzip"):
		w, err = gzip.NewWriterLevel(&buf, gzip.BestSpeed)
	case strings.HasSuffix(string(kind), "zstd"):
		w, err = zstd.NewWriter(&buf)
	case kind == "xz", kind == "bzip2":
		return pipeThrough(t, string(kind), data)
	default:
		return data
	}
	must.NoError(t, err)
	_, err = w.Write(data)
	must.NoError(t, err)
	must.NoError(t, w.Close())
	return buf.Bytes()
}

func pipeThrough(t testing.TB, program string, data []byte) []byte {
	t.Helper()
	cmd := exec.Command(program)
	if cmd.Err != nil {
		testenv.Missing(t, "the program "+program)
	}
	cmd.Stdin = bytes.NewReader(data)
	out, err := cmd.Output()
	must.NoError(t, err)
	return out
}

// blobs are an image's parts by digest.
type blobs map[string][]byte

func (b blobs) add(t testing.TB, kind types.MediaType, data []byte) v1.Descriptor {
	t.Helper()
	digest := Digest(t, data)
	b[digest.String()] = data
	return v1.Descriptor{MediaType: kind, Digest: digest, Size: int64(len(data))}
}

// build adds the image's config and layers to b, and returns its manifest and platform.
func (img Image) build(t testing.TB, b blobs) (v1.Manifest, *v1.Platform) {
	t.Helper()
	platform, err := v1.ParsePlatform(cmp.Or(img.Platform, "linux/"+runtime.GOARCH))
	must.NoError(t, err)
	config := v1.ConfigFile{OS: platform.OS, Architecture: platform.Architecture, Config: img.Config, RootFS: v1.RootFS{Type: "layers"}}
	manifest := v1.Manifest{SchemaVersion: 2, MediaType: types.OCIManifestSchema1}
	kind := cmp.Or(img.LayerType, types.OCILayer)
	for _, layer := range img.Layers {
		plain := layer.Tar(t)
		config.RootFS.DiffIDs = append(config.RootFS.DiffIDs, Digest(t, plain))
		manifest.Layers = append(manifest.Layers, b.add(t, kind, Compress(t, kind, plain)))
	}
	manifest.Config = b.add(t, types.OCIConfigJSON, marshal(t, config))
	return manifest, platform
}

func marshal(t testing.TB, value any) []byte {
	t.Helper()
	data, err := json.Marshal(value)
	must.NoError(t, err)
	return data
}
