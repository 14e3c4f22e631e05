package image

import (
	"context"
	"errors"
	"time"

	"github.com/google/go-containerregistry/pkg/name"

	"github.com/gpushare/gpushare/internal/imageref"
)

// source is an image that a request has proved its right to.
type source interface {
	// id depends on content that this process hashed, never on a digest that was only claimed.
	id() string
	// size is how many bytes fetch will count on the meter.
	size() int64
	// fetch hands each layer in order to u. It may keep files in scratch.
	fetch(ctx context.Context, scratch string, m *meter, u *unpacker) (Config, error)
}

// pull is the work that equal requests share. Store.mu guards waiters and id.
type pull struct {
	key     requestKey
	cancel  context.CancelFunc
	meter   *meter
	done    chan struct{}
	waiters map[*waiter]struct{}
	id      string // once known; kept from eviction until the waiters hold it
	// anonymous is true if the registry gave the image without a login. Only the pull's goroutine uses it.
	anonymous bool
}

// waiter is one call of Get. Store.mu guards image and err.
type waiter struct {
	ctx   context.Context
	req   Request
	image Image
	err   error
}

// join adds a waiter to the pull for key, starting it if need be. The caller holds s.mu.
func (s *Store) join(ctx context.Context, key requestKey, ref imageref.Reference, who account, req Request) (*pull, *waiter) {
	p, ok := s.pulls[key]
	if !ok {
		shared, cancel := context.WithCancel(context.WithoutCancel(ctx))
		p = &pull{key: key, cancel: cancel, meter: new(meter), done: make(chan struct{}), waiters: map[*waiter]struct{}{}}
		s.pulls[key] = p
		go func() {
			defer close(p.done)
			s.finish(p, ref, s.run(shared, p, ref, who, req.TaskDir))
			s.evict()
		}()
	}
	w := &waiter{ctx: ctx, req: req}
	p.waiters[w] = struct{}{}
	return p, w
}

// leave gives a waiter its result. The last to leave stops the pull.
func (s *Store) leave(p *pull, w *waiter) (Image, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(p.waiters, w)
	if len(p.waiters) == 0 {
		p.cancel()
		if s.pulls[p.key] == p {
			delete(s.pulls, p.key)
		}
	}
	if w.image.ID == "" && w.err == nil {
		return Image{}, w.ctx.Err()
	}
	return w.image, w.err
}

// finish records the registry's answer and passes it to the waiters.
func (s *Store) finish(p *pull, ref imageref.Reference, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pulls[p.key] != p {
		return // everyone left
	}
	delete(s.pulls, p.key)
	switch {
	case err == nil && !s.touch(p.id):
		err = errors.New("it was deleted from the node's cache while the task started: start the task again")
	case err == nil && !ref.Moves() && p.anonymous:
		err = s.grants.remember(p.key.public(), p.id, time.Now())
	case err == nil && !ref.Moves():
		err = s.grants.remember(p.key, p.id, time.Now())
	case errors.Is(err, ErrUnauthorized), errors.Is(err, ErrNotFound):
		err = errors.Join(err, s.grants.forget(p.key))
	}
	for w := range p.waiters {
		switch {
		case w.ctx.Err() != nil: // its Release may already have come
		case err != nil:
			w.err = sentence(w.req.Ref, err)
		default:
			w.image = s.hold(w.req.Holder, p.id)
		}
	}
}

// run finds out which image the request means, and sees that it is in the cache.
func (s *Store) run(ctx context.Context, p *pull, ref imageref.Reference, who account, taskDir string) error {
	if ref.Remote != nil {
		return s.runRemote(ctx, p, ref.Remote, who)
	}
	file, archive, err := openArchive(taskDir, ref.Archives)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	src, err := resolveArchive(ctx, file, archive.Image, s.limits)
	if err != nil {
		return err
	}
	return s.ensure(ctx, p, src)
}

func (s *Store) runRemote(ctx context.Context, p *pull, ref name.Reference, who account) error {
	login, err := who.login(ctx, ref.Context().RegistryStr())
	if err != nil {
		return err
	}
	p.anonymous = login.anonymous()
	src, err := s.resolveRemote(ctx, ref, login)
	if err != nil {
		return err
	}
	if err := s.ensure(ctx, p, src); err != nil {
		return err
	}
	s.renewRecord(ctx, src)
	return nil
}

// renewRecord adds what an older gpushare did not keep of a cached image's config.
// The image runs without it as it did before, so a failure is left to the next pull.
func (s *Store) renewRecord(ctx context.Context, src *remoteImage) {
	s.mu.Lock()
	rec := s.images[src.id()]
	outdated := rec != nil && rec.Version < recordVersion
	s.mu.Unlock()
	if !outdated {
		return
	}
	config, err := src.config(ctx)
	if err != nil {
		return
	}
	s.mu.Lock()
	rec.Version, rec.Config = recordVersion, config.toRun()
	renewed := *rec
	s.mu.Unlock()
	_ = s.disk.writeRecord(s.disk.path("images", src.id()), &renewed)
}

// ensure unpacks src unless it is cached. Pulls that reach one image by different
// tags, credentials or files take turns, so that one's failure is not another's.
func (s *Store) ensure(ctx context.Context, p *pull, src source) error {
	id, turn := src.id(), make(chan struct{})
	for {
		s.mu.Lock()
		p.id = id
		cached := s.touch(id)
		other, busy := s.unpacking[id]
		if !cached && !busy {
			s.unpacking[id] = turn
		}
		s.mu.Unlock()
		if cached {
			return nil
		}
		p.meter.start(src.size())
		if !busy {
			break
		}
		select {
		case <-other:
		case <-ctx.Done():
			return ctx.Err()
		}
	}

	rec, err := s.build(ctx, src, p.meter)
	// On a disk smaller than the cache's limit, nothing else would ever be evicted.
	if diskFull(err) && s.shrinkTo(0) {
		p.meter.start(src.size())
		rec, err = s.build(ctx, src, p.meter)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil {
		s.images[id] = rec
	}
	delete(s.unpacking, id)
	close(turn)
	return err
}

// build unpacks src into the cache's folder.
func (s *Store) build(ctx context.Context, src source, m *meter) (*record, error) {
	return s.disk.add(src.id(), func(rootfs, scratch string) (*record, error) {
		u := &unpacker{root: rootfs, limits: s.limits}
		config, err := src.fetch(ctx, scratch, m, u)
		return &record{Version: recordVersion, Config: config, Bytes: u.onDisk, used: time.Now()}, err
	})
}
