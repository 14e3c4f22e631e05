package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"syscall"
	"time"

	"github.com/docker/docker-credential-helpers/client"
	"github.com/docker/docker-credential-helpers/credentials"
	"github.com/google/go-containerregistry/pkg/authn"
)

// helperTimeout leaves a cloud's helper time for several calls over the network.
const helperTimeout = time.Minute

// askHelper gets a login from a Docker credential helper, or nothing if it has none.
// What the helper prints may be secret, so no error repeats it.
func askHelper(ctx context.Context, helper, server string, patience time.Duration) (authn.AuthConfig, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	name := "docker-credential-" + helper
	run := new(helperRun)
	found, err := client.Get(func(args ...string) client.Program {
		run.cmd = exec.CommandContext(ctx, name, args...)
		return run
	}, server)

	fault := "answered with something other than a login"
	switch {
	case err == nil && found.Username == "<token>": // the protocol's mark for a refresh token
		return authn.AuthConfig{IdentityToken: found.Secret}, nil
	case err == nil:
		return authn.AuthConfig{Username: found.Username, Password: found.Secret}, nil
	case credentials.IsErrCredentialsNotFound(err):
		return authn.AuthConfig{}, nil
	case errors.Is(run.err, exec.ErrNotFound):
		return authn.AuthConfig{}, fmt.Errorf("the credential helper %s, which images.auth_config names, is not on the Nomad agent's PATH: ask the node's operator to install it, or give the task an `auth` block", name)
	case ctx.Err() != nil:
		fault = fmt.Sprintf("gave no answer in %s", patience)
	case run.err != nil:
		fault = fmt.Sprintf("failed (%v)", run.err)
	}
	return authn.AuthConfig{}, fmt.Errorf("the credential helper of images.auth_config %s: ask the node's operator to try `echo %s | %s get` as the agent's user, or give the task an `auth` block", fault, server, name)
}

// helperRun is the library's client.Program, made to end with its context.
type helperRun struct {
	cmd *exec.Cmd
	err error
}

func (h *helperRun) Input(in io.Reader) { h.cmd.Stdin = in }

func (h *helperRun) Output() (out []byte, err error) {
	// Many helpers are scripts, so their children are killed with them.
	h.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	h.cmd.Cancel = func() error { return syscall.Kill(-h.cmd.Process.Pid, syscall.SIGKILL) }
	// A daemon that the helper started, such as gpg-agent, may keep its output open.
	h.cmd.WaitDelay = time.Second
	if out, err = h.cmd.Output(); !errors.Is(err, exec.ErrWaitDelay) {
		h.err = err
	}
	return out, h.err
}
