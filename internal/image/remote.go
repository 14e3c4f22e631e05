package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sync/errgroup"
)

// parallelDownloads is Docker's default.
const parallelDownloads = 3

// remoteImage is an image whose manifest a registry has given to this request.
type remoteImage struct {
	registry *registry
	manifest manifest
	bytes    int64
}

func (s *Store) resolveRemote(ctx context.Context, ref name.Reference, as login) (*remoteImage, error) {
	r, err := s.connect(ctx, ref.Context(), as)
	if err != nil {
		return nil, err
	}
	data, err := r.document(ctx, "manifests", ref.Identifier())
	if err != nil {
		return nil, err
	}
	if _, pinned := ref.(name.Digest); pinned {
		want, err := v1.NewHash(ref.Identifier())
		if err != nil {
			return nil, fmt.Errorf("%w: use a sha256 digest", err)
		}
		if err := verifyBytes(want, data); err != nil {
			return nil, err
		}
	}
	m, err := findManifest(data, func(child v1.Hash) ([]byte, error) { return r.document(ctx, "manifests", child.String()) })
	if err != nil {
		return nil, err
	}
	img := &remoteImage{registry: r, manifest: m}
	for _, layer := range m.Layers {
		if layer.Size < 0 {
			return nil, damaged("a layer's size is negative")
		}
		if layer.Size > s.limits.size.Bytes()-img.bytes {
			return nil, s.limits.tooLarge()
		}
		img.bytes += layer.Size
	}
	return img, nil
}

// id includes the repository. Otherwise anyone who knew a private image's
// manifest could serve it from elsewhere and be given the cached layers.
func (r *remoteImage) id() string { return hashOf(r.registry.repo.Name(), r.manifest.digest) }

func (r *remoteImage) size() int64 { return r.bytes }

// fetch downloads several layers at once, and unpacks each when it has been
// verified and its turn has come.
func (r *remoteImage) fetch(ctx context.Context, scratch string, m *meter, u *unpacker) (Config, error) {
	config, err := r.config(ctx)
	if err != nil {
		return Config{}, err
	}
	layers := r.manifest.Layers
	file := func(i int) string { return filepath.Join(scratch, fmt.Sprint("layer", i)) }
	arrived := make([]chan struct{}, len(layers))
	for i := range arrived {
		arrived[i] = make(chan struct{})
	}

	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(1 + parallelDownloads) // the first goroutine unpacks
	group.Go(func() error {
		for i, diffID := range config.RootFS.DiffIDs {
			select {
			case <-arrived[i]:
			case <-ctx.Done():
				return ctx.Err()
			}
			layer, err := os.Open(file(i))
			if err != nil {
				return err
			}
			if err := errors.Join(u.apply(ctx, layer, diffID), layer.Close(), os.Remove(file(i))); err != nil {
				return err
			}
		}
		return nil
	})
	for i, layer := range layers {
		group.Go(func() error {
			err := r.download(ctx, layer, file(i), m)
			if err == nil {
				close(arrived[i])
			}
			return err
		})
	}
	return config.toRun(), group.Wait()
}

func (r *remoteImage) config(ctx context.Context) (imageConfig, error) {
	digest := r.manifest.Config.Digest
	data, err := r.registry.document(ctx, "blobs", digest.String())
	if err != nil {
		return imageConfig{}, err
	}
	if err := verifyBytes(digest, data); err != nil {
		return imageConfig{}, err
	}
	return parseConfig(data, len(r.manifest.Layers))
}

// download asks only the registry: a foreign layer's own URLs are never followed.
func (r *remoteImage) download(ctx context.Context, layer v1.Descriptor, to string, m *meter) error {
	err := r.registry.get(ctx, "blobs", layer.Digest.String(), func(body io.Reader) error {
		file, err := os.Create(to)
		if err != nil {
			return err
		}
		rest := &io.LimitedReader{R: body, N: layer.Size}
		err = copyVerified(file, io.TeeReader(rest, m), layer.Digest)
		if err != nil {
			m.done.Add(rest.N - layer.Size) // the next try counts these bytes again
		}
		return errors.Join(err, file.Close())
	})
	if errors.Is(err, ErrNotFound) && len(layer.URLs) > 0 {
		return errors.New("a layer is kept outside the registry, where it is not fetched from: push the image with all its layers")
	}
	return err
}
