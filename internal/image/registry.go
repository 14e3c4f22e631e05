package image

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

const acceptManifests = string(types.OCIImageIndex + "," + types.OCIManifestSchema1 + "," +
	types.DockerManifestList + "," + types.DockerManifestSchema2)

// registry reads one repository with one login, and no other.
type registry struct {
	repo    name.Repository
	login   login
	retries []time.Duration
	client  http.Client
}

func (s *Store) connect(ctx context.Context, repo name.Repository, as login) (*registry, error) {
	g := guard{next: s.transport, registry: repo.RegistryStr(), insecure: s.insecure}
	var err error
	if g.allowsPlainHTTP(g.registry) {
		if repo.Registry, err = name.NewRegistry(g.registry, name.Insecure); err != nil {
			return nil, err
		}
	}
	r := &registry{repo: repo, login: as, retries: s.retries}
	return r, r.retry(ctx, func() error {
		r.client.Transport, err = transport.NewWithContext(ctx, repo.Registry, as.authenticator(), g, []string{repo.Scope(transport.PullScope)})
		return r.explain(err)
	})
}

// get passes one manifest or blob to use, and again from its start if the connection breaks.
func (r *registry) get(ctx context.Context, kind, id string, use func(io.Reader) error) error {
	// The transport turns this into plain HTTP if that is what the registry answered on.
	address := fmt.Sprintf("https://%s/v2/%s/%s/%s", r.repo.RegistryStr(), r.repo.RepositoryStr(), kind, id)
	return r.retry(ctx, func() error {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
		if err != nil {
			return err
		}
		if kind == "manifests" {
			req.Header.Set("Accept", acceptManifests)
		}
		resp, err := r.client.Do(req)
		if err != nil {
			return r.explain(err)
		}
		defer func() { _ = resp.Body.Close() }()
		if resp.StatusCode != http.StatusOK {
			return r.explainStatus(resp.StatusCode)
		}
		if err = use(resp.Body); errors.As(err, new(networkError)) {
			return r.explain(err)
		}
		return err
	})
}

func (r *registry) document(ctx context.Context, kind, id string) (data []byte, err error) {
	err = r.get(ctx, kind, id, func(body io.Reader) error {
		data, err = readDocument(body)
		return err
	})
	return data, err
}

func (r *registry) retry(ctx context.Context, try func() error) error {
	for _, pause := range r.retries {
		if err := try(); !errors.Is(err, ErrUnreachable) {
			return err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return try()
}

// explain sorts the library's errors. One may hold two causes, from HTTPS and
// from plain HTTP, so the order matters.
func (r *registry) explain(err error) error {
	if err == nil {
		return nil
	}
	if cause, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fmt.Errorf("the registry's certificate is not trusted (%s): check the name, or ask the node's operator to install its authority's certificate", r.quote(cause.Err))
	}
	if cause, ok := errors.AsType[*transport.Error](err); ok {
		return r.explainStatus(cause.StatusCode)
	}
	if cause, ok := errors.AsType[networkError](err); ok {
		return fail(ErrUnreachable, "registry %s is unreachable (%s): check its name and the node's network, then try again", r.repo.RegistryStr(), r.quote(cause))
	}
	if cause, ok := errors.AsType[plainHTTPError](err); ok {
		return cause
	}
	return fmt.Errorf("%s does not answer as a registry should (%s): check the name, and tell its operator", r.repo.RegistryStr(), r.quote(err))
}

// explainStatus leaves out the response's body, which the job's owner may have no right to see.
func (r *registry) explainStatus(code int) error {
	host, status := r.repo.RegistryStr(), fmt.Sprintf("HTTP %d %s", code, http.StatusText(code))
	refused := code == http.StatusUnauthorized || code == http.StatusForbidden
	switch {
	case refused && r.login.anonymous():
		return fail(ErrUnauthorized, "not authorised by %s, so it is private or does not exist: check the name, or give the task an `auth` block", host)
	case refused && r.login.ofNode:
		return fail(ErrUnauthorized, "the node's login is not authorised by %s: check the name, give the task an `auth` block, or ask the node's operator to renew the login in images.auth_config", host)
	case refused:
		return fail(ErrUnauthorized, "user %.100q is not authorised by %s: check the name and the credentials in the task's `auth` block", r.login.Username, host)
	case code == http.StatusNotFound:
		return fail(ErrNotFound, "it was not found in %s: check the name and the tag, and that the push finished", host)
	case code == http.StatusTooManyRequests:
		return fail(ErrUnreachable, "registry %s is limiting pulls (%s): try again later, or give the task an `auth` block", host, status)
	case code == http.StatusRequestTimeout || code >= http.StatusInternalServerError:
		return fail(ErrUnreachable, "registry %s is unreachable (%s): try again later", host, status)
	}
	return fmt.Errorf("%s refused the pull (%s): check the name, and that it is a registry", host, status)
}

// quote gives the start of an error's text, in which a server may have echoed the credentials.
func (r *registry) quote(err error) string {
	// The library puts a token server's body on the second line.
	text, _, _ := strings.Cut(r.login.redact(err.Error()), "\n")
	return fmt.Sprintf("%.200s", text)
}
