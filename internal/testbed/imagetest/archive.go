package imagetest

import (
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// OCIArchive returns the image, and any others, as an OCI layout in a tar file.
// Its index gives the platform of those that have one set.
func (img Image) OCIArchive(t testing.TB, others ...Image) []byte {
	t.Helper()
	b, index := blobs{}, v1.IndexManifest{SchemaVersion: 2}
	for _, img := range append([]Image{img}, others...) {
		manifest, platform := img.build(t, b)
		entry := b.add(t, manifest.MediaType, marshal(t, manifest))
		if img.Platform != "" {
			entry.Platform = platform
		}
		if len(img.Names) == 0 {
			index.Manifests = append(index.Manifests, entry)
		}
		for _, name := range img.Names {
			entry.Annotations = map[string]string{"org.opencontainers.image.ref.name": name}
			index.Manifests = append(index.Manifests, entry)
		}
	}
	files := map[string]string{"oci-layout": `{"imageLayoutVersion":"1.0.0"}`, "index.json": string(marshal(t, index))}
	for digest, data := range b {
		files["blobs/"+strings.Replace(digest, ":", "/", 1)] = string(data)
	}
	return Files(files).Tar(t)
}

// DockerArchive returns the image, and any others, as `docker save` wrote them before it took up OCI's layout.
func (img Image) DockerArchive(t testing.TB, others ...Image) []byte {
	t.Helper()
	var members Layer
	var contents []map[string]any
	for _, img := range append([]Image{img}, others...) {
		b := blobs{}
		img.LayerType = types.DockerUncompressedLayer
		manifest, _ := img.build(t, b)
		config := manifest.Config.Digest.Hex + ".json"
		members = append(members, File(config, string(b[manifest.Config.Digest.String()])))
		var names []string
		for _, layer := range manifest.Layers {
			name := layer.Digest.Hex + "/layer.tar"
			if slices.Contains(names, name) {
				members = append(members, Symlink("again-"+name, "../"+name))
				name = "again-" + name
			} else {
				members = append(members, File(name, string(b[layer.Digest.String()])))
			}
			names = append(names, name)
		}
		contents = append(contents, map[string]any{"Config": config, "Layers": names, "RepoTags": img.Names})
	}
	return append(members, File("manifest.json", string(marshal(t, contents)))).Tar(t)
}
