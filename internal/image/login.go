package image

import (
	"context"
	"encoding/base64"
	"net/url"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/gpushare/gpushare/internal/imageref"
)

// account is on whose behalf an image is pulled: the job's, or else the node's.
type account interface {
	// hash differs between accounts that may be given different images. It is empty with no credentials.
	hash() string
	login(ctx context.Context, registry string) (login, error)
}

func (s *Store) accountFor(ref imageref.Reference, req Request) account {
	own := login{AuthConfig: authn.AuthConfig{Username: req.Username, Password: req.Password}}
	if !own.anonymous() || s.logins.path == "" || ref.Remote == nil {
		return own
	}
	return s.logins.read()
}

// login is what one registry is shown. A task's `auth` block, which may be empty, is one login for every registry.
type login struct {
	authn.AuthConfig
	// ofNode is true for the operator's login, of which a job may not even see the user's name.
	ofNode bool
}

func (l login) anonymous() bool { return l.AuthConfig == authn.AuthConfig{} }

func (l login) hash() string {
	if l.anonymous() {
		return ""
	}
	return hashOf(l.Username, l.Password)
}

func (l login) login(context.Context, string) (login, error) { return l, nil }

func (l login) authenticator() authn.Authenticator {
	if l.anonymous() {
		return authn.Anonymous
	}
	return authn.FromConfig(l.AuthConfig)
}

// redact takes the login's secrets out of text, in each form in which they are sent.
func (l login) redact(text string) string {
	secrets := []string{l.Password, l.IdentityToken, l.RegistryToken}
	if l.ofNode {
		secrets = append(secrets, l.Username) // some registries take a token there
	}
	var pairs []string
	if l.Password != "" {
		pairs = append(pairs, base64.StdEncoding.EncodeToString([]byte(l.Username+":"+l.Password)), "***")
	}
	for _, secret := range secrets {
		if secret != "" {
			pairs = append(pairs, secret, "***", url.QueryEscape(secret), "***")
		}
	}
	return strings.NewReplacer(pairs...).Replace(text)
}
