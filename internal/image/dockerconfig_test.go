package image

import (
	"context"
	"encoding/base64"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/imagetest"
)

// loggedIn is a node with an images.auth_config, and a registry that wants "node:hunter2".
type loggedIn struct {
	*Store
	t       *testing.T
	options Options
	reg     *imagetest.Registry
	private Request
}

func withAuthConfig(t *testing.T, config string) loggedIn {
	t.Helper()
	n := loggedIn{t: t, options: options(t), reg: imagetest.NewRegistry(t)}
	n.options.AuthConfig = filepath.Join(t.TempDir(), "config.json")
	n.Store, n.private = open(t, n.options), Request{Ref: n.reg.Push(t, "app:1", saying("secret")).Ref}
	n.reg.RequireAuth("node", "hunter2")
	n.write(config)
	return n
}

// write replaces the file. HOST stands for the registry.
func (n loggedIn) write(config string) {
	must.NoError(n.t, os.WriteFile(n.options.AuthConfig, []byte(strings.ReplaceAll(config, "HOST", n.reg.Host)), 0o600))
}

func auths(key, pair string) string {
	return fmt.Sprintf(`{"auths":{%q:{"auth":%q}}}`, key, base64.StdEncoding.EncodeToString([]byte(pair)))
}

// installHelper puts docker-credential-test on the PATH, and returns its file.
func installHelper(t *testing.T, script string) string {
	t.Helper()
	file := filepath.Join(t.TempDir(), "docker-credential-test")
	t.Setenv("PATH", filepath.Dir(file)+":"+os.Getenv("PATH"))
	must.NoError(t, os.WriteFile(file, []byte("#!/bin/sh\n"+script), 0o700))
	return file
}

const giveLogin = `echo '{"Username":"node","Secret":"hunter2"}'`

func TestNodesLoginIsFoundWhereDockerKeepsIt(t *testing.T) {
	installHelper(t, `[ "$1" = get ] && grep -q '^127.0.0.1:[0-9]*$' && `+giveLogin)
	for _, config := range []string{
		auths("HOST", "node:hunter2"),
		auths("https://HOST/v1/", "node:hunter2"),
		`{"auths":{"HOST":{"username":"node","password":"hunter2"}},"credHelpers":{"other.example":"absent"}}`,
		`{"auths":{"HOST":{}},"credsStore":"test"}`,
		`{"credHelpers":{"HOST":"test"},"credsStore":"absent"}`,
	} {
		n := withAuthConfig(t, config)
		must.Eq(t, "secret", says(t, get(t, n.Store, n.private)))
	}
}

func TestLoginForAnotherRegistryIsNotSent(t *testing.T) {
	n := withAuthConfig(t, auths("127.0.0.1:1", "node:hunter2"))
	refused(t, n.Store, n.private, "private or does not exist")
}

func TestDockerHubsLoginIsFoundUnderEachOfItsNames(t *testing.T) {
	for _, key := range []string{"https://index.docker.io/v1/", "index.docker.io", "docker.io"} {
		found, err := nodeAccount{data: []byte(auths(key, "node:hunter2"))}.login(t.Context(), name.DefaultRegistry)
		must.NoError(t, err)
		must.Eq(t, "hunter2", found.Password)
	}
}

func TestHelperWithoutALoginLeavesItToTheFile(t *testing.T) {
	installHelper(t, "echo credentials not found in native keychain; exit 1")
	n := withAuthConfig(t, `{"credsStore":"test"}`)
	refused(t, n.Store, n.private, "private or does not exist")
	n.write(`{"credsStore":"test","auths":{"HOST":{"username":"node","password":"hunter2"}}}`)
	must.Eq(t, "secret", says(t, get(t, n.Store, n.private)))
}

func TestJobsOwnCredentialsWinOverTheNodes(t *testing.T) {
	n := withAuthConfig(t, auths("HOST", "node:hunter2"))
	get(t, n.Store, n.private)
	refused(t, n.Store, Request{Ref: n.private.Ref, Username: "me", Password: "wrong"}, `user "me"`)
	n.write("broken")
	n.reg.RequireAuth("me", "right")
	must.Eq(t, "secret", says(t, get(t, n.Store, Request{Ref: n.private.Ref, Username: "me", Password: "right"})))
	n.write(auths("HOST", "node:hunter2"))
	refused(t, open(t, n.options), n.private, "node's login is not authorised")
}

func TestRotatedLoginIsUsedAtTheNextPull(t *testing.T) {
	n := withAuthConfig(t, auths("HOST", "node:expired"))
	err := refusal(t, n.Store, n.private, "renew the login in images.auth_config")
	must.ErrorIs(t, err, ErrUnauthorized)
	n.write(auths("HOST", "node:hunter2"))
	must.Eq(t, "secret", says(t, get(t, n.Store, n.private)))
}

func TestImageThatTheNodesLoginOpenedClosesWithIt(t *testing.T) {
	n := withAuthConfig(t, auths("HOST", "node:hunter2"))
	get(t, n.Store, n.private)
	before := n.reg.Counts()
	get(t, n.Store, n.private)
	must.Eq(t, before, n.reg.Counts())

	n.write("{}")
	refused(t, n.Store, n.private, "not authorised")
	n.write(auths("HOST", "node:hunter2"))
	get(t, n.Store, n.private)
	n.options.AuthConfig = ""
	refused(t, open(t, n.options), n.private, "not authorised")
}

func TestCachedPublicImageNeedsNoLoginUntilItsTagMoves(t *testing.T) {
	n := withAuthConfig(t, "{}")
	n.reg.RequireAuth("", "")
	get(t, n.Store, n.private)
	n.write("broken")
	must.Eq(t, "secret", says(t, get(t, open(t, n.options), n.private)))

	n.write(auths("HOST", "node:hunter2"))
	n.reg.RequireAuth("node", "hunter2")
	n.reg.Push(t, "app:1", saying("newer"))
	get(t, n.Store, Request{Ref: n.private.Ref, ForcePull: true})
	must.Eq(t, "newer", says(t, get(t, n.Store, n.private)))
}

func TestBrokenAuthConfigIsExplainedWithoutItsSecrets(t *testing.T) {
	for _, c := range []struct{ config, helper, words string }{
		{`{"auths":hunter2}`, "", "JSON breaks at byte 10"},
		{`{"auths":{"HOST":{"password":"hunter2`, "", "JSON breaks"},
		{`{"auths":{"hunter2":1}}`, "", "wrong type"},
		{auths("HOST", "hunter2"), "", "user:password in base64"},
		{`{"credsStore":"absent"}`, "", "docker-credential-absent, which images.auth_config names, is not on"},
		{`{"credsStore":"test"}`, "echo hunter2; echo hunter2 >&2; exit 3", "failed (exit status 3)"},
		{`{"credsStore":"test"}`, "echo hunter2", "something other than a login"},
	} {
		installHelper(t, c.helper)
		n := withAuthConfig(t, c.config)
		must.StrNotContains(t, refusal(t, n.Store, n.private, c.words).Error(), "hunter2")
	}
	n := withAuthConfig(t, "")
	must.NoError(t, os.Remove(n.options.AuthConfig))
	refused(t, n.Store, n.private, "cannot be read (open "+n.options.AuthConfig+": no such file")
}

func TestHelpersRefreshTokenIsTradedAndNeverShown(t *testing.T) {
	installHelper(t, `echo '{"Username":"<token>","Secret":"hunter2"}'`)
	n := withAuthConfig(t, `{"credsStore":"test"}`)
	n.reg.RequireAuth("", "")
	answerWith := func(field string) {
		n.reg.Intercept(func(w http.ResponseWriter, req *http.Request) bool {
			switch {
			case req.Header.Get("Authorization") == "Bearer for-hunter2":
				return false
			case req.URL.Path == "/token":
				_, _ = fmt.Fprintf(w, `{%q:"for-%s"}`, field, req.PostFormValue("refresh_token"))
			default:
				w.Header().Set("WWW-Authenticate", `Bearer realm="http://`+n.reg.Host+`/token"`)
				w.WriteHeader(http.StatusUnauthorized)
			}
			return true
		})
	}
	answerWith("echo")
	must.StrNotContains(t, refusal(t, n.Store, n.private, "does not answer as a registry").Error(), "hunter2")
	answerWith("access_token")
	must.Eq(t, "secret", says(t, get(t, n.Store, n.private)))
}

func TestHungHelperEndsWithItsPull(t *testing.T) {
	helper := installHelper(t, `sleep 600 & echo $! >>"$0.pids"; wait`)
	n := withAuthConfig(t, `{"credsStore":"test"}`)
	children := func() []string {
		pids, _ := os.ReadFile(helper + ".pids")
		return strings.Fields(string(pids))
	}
	ctx, cancel := context.WithCancel(t.Context())
	first, second := getLater(ctx, n.Store, n.private), getLater(ctx, n.Store, n.private)
	until(t, func() bool { return n.waiting() == 2 && len(children()) > 0 })
	cancel()
	must.ErrorIs(t, (<-first).err, context.Canceled)
	must.ErrorIs(t, (<-second).err, context.Canceled)
	must.Len(t, 1, children(), must.Sprint("tasks that share a pull share its helper"))
	until(t, func() bool {
		command, _ := os.ReadFile("/proc/" + children()[0] + "/cmdline")
		return len(command) == 0
	})

	n.logins.patience = 50 * time.Millisecond
	refused(t, n.Store, n.private, "gave no answer in 50ms")
}

func TestHelperMayLeaveADaemonBehind(t *testing.T) {
	installHelper(t, `while [ -e "$0" ]; do sleep 0.1; done & `+giveLogin)
	n := withAuthConfig(t, `{"credsStore":"test"}`)
	must.Eq(t, "secret", says(t, get(t, n.Store, n.private)))
}
