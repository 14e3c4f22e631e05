package image

import (
	"cmp"
	"encoding/json"
	"fmt"

	v1 "github.com/google/go-containerregistry/pkg/v1"
)

// An archive's table of contents is in one of these files.
const (
	dockerContents = "manifest.json"
	ociContents    = "index.json"
)

// image returns the wanted image's config and its layers' names. Docker writes both
// tables of contents, and only its own is sure to name layers that were saved.
func (m members) image(wanted string) (config []byte, layers []string, err error) {
	if m[dockerContents] != nil {
		return m.dockerImage(wanted)
	}
	return m.ociImage(wanted)
}

func (m members) readContents(name string, into any) error {
	data, err := m.read(name)
	if err == nil && json.Unmarshal(data, into) != nil {
		return errNoImage // a file system can have a file of that name too
	}
	return err
}

func (m members) dockerImage(wanted string) (config []byte, layers []string, err error) {
	var images []struct {
		Config           string
		RepoTags, Layers []string
	}
	if err := m.readContents(dockerContents, &images); err != nil {
		return nil, nil, err
	}
	var all []listing
	for i, image := range images {
		all = append(all, listing{position: i, content: image.Config, names: image.RepoTags})
	}
	chosen, err := choose(all, wanted)
	if err != nil {
		return nil, nil, err
	}
	image := images[chosen[0].position]
	config, err = m.read(image.Config)
	return config, image.Layers, err
}

func (m members) ociImage(wanted string) (config []byte, layers []string, err error) {
	digest, err := m.chooseOCI(wanted)
	if err != nil {
		return nil, nil, err
	}
	data, err := m.readBlob(digest)
	if err != nil {
		return nil, nil, err
	}
	found, err := findManifest(data, m.readBlob)
	if err != nil {
		return nil, nil, err
	}
	for _, layer := range found.Layers {
		layers = append(layers, blobName(layer.Digest))
	}
	config, err = m.readBlob(found.Config.Digest)
	return config, layers, err
}

func (m members) chooseOCI(wanted string) (v1.Hash, error) {
	var index manifest
	if err := m.readContents(ociContents, &index); err != nil {
		return v1.Hash{}, err
	}
	var all []listing
	for i, entry := range index.Manifests {
		// Tools put a whole name or only a tag in OCI's annotation. Docker and containerd add their own.
		l := listing{position: i, content: entry.Digest.String(), platform: entry.Platform, label: entry.Annotations["org.opencontainers.image.ref.name"]}
		if name := cmp.Or(entry.Annotations["io.containerd.image.name"], l.label); name != "" {
			l.names = []string{name}
		}
		all = append(all, l)
	}
	chosen, err := choose(all, wanted)
	if err != nil {
		return v1.Hash{}, err
	}
	var entries []v1.Descriptor
	for _, l := range chosen {
		entries = append(entries, index.Manifests[l.position])
	}
	return choosePlatform(entries)
}

func blobName(digest v1.Hash) string { return fmt.Sprintf("blobs/%s/%s", digest.Algorithm, digest.Hex) }

func (m members) readBlob(digest v1.Hash) ([]byte, error) {
	data, err := m.read(blobName(digest))
	if err != nil {
		return nil, err
	}
	return data, verifyBytes(digest, data)
}
