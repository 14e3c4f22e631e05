package image

import (
	"archive/tar"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
)

// maxMembers bounds an archive's table of contents, which needs a few entries a layer.
const maxMembers = 10_000

// archiveImage is an OCI layout or `docker save` output in a tar file. It is known by
// the hash of the whole file, since only holding every byte proves a right to it.
type archiveImage struct {
	file   *os.File
	bytes  int64
	digest v1.Hash
}

func resolveArchive(ctx context.Context, file *os.File, l limits) (*archiveImage, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if info.Size() > l.size.Bytes() {
		return nil, l.tooLarge()
	}
	a := &archiveImage{file: file, bytes: info.Size()}
	a.digest, _, err = v1.SHA256(a.reader(ctx))
	return a, err
}

func (a *archiveImage) reader(ctx context.Context) io.Reader {
	return cancellable{ctx, io.NewSectionReader(a.file, 0, a.bytes)}
}

func (a *archiveImage) id() string  { return a.digest.Hex }
func (a *archiveImage) size() int64 { return a.bytes }

func (a *archiveImage) fetch(ctx context.Context, scratch string, m *meter, u *unpacker) (Config, error) {
	snapshot, err := os.Create(filepath.Join(scratch, "archive"))
	if err != nil {
		return Config{}, err
	}
	defer func() { _ = snapshot.Close() }()
	if err := a.copyTo(ctx, snapshot, m, u.limits); err != nil {
		return Config{}, err
	}
	files, err := listMembers(ctx, snapshot)
	if err != nil {
		return Config{}, err
	}
	data, layers, err := files.image()
	if err != nil {
		return Config{}, err
	}
	config, err := parseConfig(data, len(layers))
	if err != nil {
		return Config{}, err
	}
	for i, name := range layers {
		layer, err := files.open(name)
		if err != nil {
			return Config{}, err
		}
		if err := u.apply(ctx, layer, config.RootFS.DiffIDs[i]); err != nil {
			return Config{}, err
		}
	}
	return config.Config, nil
}

// copyTo decompresses the archive to where the task cannot change it, and checks
// that it is still what was hashed: other jobs will be given this image.
func (a *archiveImage) copyTo(ctx context.Context, to io.Writer, m *meter, l limits) error {
	v, err := newVerifier(a.digest)
	if err != nil {
		return err
	}
	plain, err := decompress(io.TeeReader(a.reader(ctx), io.MultiWriter(v, &tally{meter: m})))
	if err != nil {
		return err
	}
	defer func() { _ = plain.Close() }()
	if _, err := io.Copy(to, bounded{cancellable{ctx, plain}, new(int64), l}); err != nil {
		return err
	}
	if v.check() != nil {
		return errors.New("the archive changed while it was read: finish writing it before the task starts")
	}
	return nil
}

// members are an archive's files by name.
type members map[string]*io.SectionReader

func listMembers(ctx context.Context, file *os.File) (members, error) {
	if _, err := file.Seek(0, io.SeekStart); err != nil {
		return nil, err
	}
	files, links, tr := members{}, map[string]string{}, tar.NewReader(file)
	for n := 0; ctx.Err() == nil; n++ {
		hdr, err := tr.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil || n == maxMembers || len(hdr.Name)+len(hdr.Linkname) > maxPath {
			return nil, notAnArchive()
		}
		// Cloned, because a name can be a slice of a far larger header.
		switch name := strings.Clone(path.Clean(hdr.Name)); hdr.Typeflag {
		case tar.TypeReg:
			offset, err := file.Seek(0, io.SeekCurrent)
			if err != nil {
				return nil, err
			}
			files[name] = io.NewSectionReader(file, offset, hdr.Size)
		case tar.TypeSymlink: // how `docker save` stores a repeated layer
			links[name] = path.Join(path.Dir(name), hdr.Linkname)
		}
	}
	for name, target := range links {
		files[name] = files[target]
	}
	return files, ctx.Err()
}

func notAnArchive() error {
	return errors.New("the file is not a whole OCI or Docker image archive: make it with `docker save` or `podman save`, not `export`")
}

func (m members) open(name string) (io.Reader, error) {
	file := m[path.Clean(name)]
	if file == nil {
		return nil, damaged("the archive lacks %q", name)
	}
	return io.NewSectionReader(file, 0, file.Size()), nil
}

func (m members) read(name string) ([]byte, error) {
	file, err := m.open(name)
	if err != nil {
		return nil, err
	}
	return readDocument(file)
}

// image returns the config and the layers' names. Docker writes both tables of
// contents, and only its own is sure to name layers that were saved.
func (m members) image() (config []byte, layers []string, err error) {
	switch {
	case m["manifest.json"] != nil:
		return m.dockerImage()
	case m["index.json"] != nil:
		return m.ociImage()
	}
	return nil, nil, notAnArchive()
}

func (m members) dockerImage() (config []byte, layers []string, err error) {
	data, err := m.read("manifest.json")
	if err != nil {
		return nil, nil, err
	}
	var images []struct {
		Config string
		Layers []string
	}
	if err := json.Unmarshal(data, &images); err != nil {
		return nil, nil, notAnArchive()
	}
	if len(images) != 1 {
		return nil, nil, severalImages(len(images))
	}
	config, err = m.read(images[0].Config)
	return config, images[0].Layers, err
}

func (m members) ociImage() (config []byte, layers []string, err error) {
	blob := func(h v1.Hash) string { return fmt.Sprintf("blobs/%s/%s", h.Algorithm, h.Hex) }
	index, err := m.read("index.json")
	if err != nil {
		return nil, nil, err
	}
	found, err := findManifest(index, func(h v1.Hash) ([]byte, error) { return m.read(blob(h)) })
	if err != nil {
		return nil, nil, err
	}
	for _, layer := range found.Layers {
		layers = append(layers, blob(layer.Digest))
	}
	if config, err = m.read(blob(found.Config.Digest)); err != nil {
		return nil, nil, err
	}
	return config, layers, verifyBytes(found.Config.Digest, config)
}
