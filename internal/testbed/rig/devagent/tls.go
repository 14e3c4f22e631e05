package devagent

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/hashicorp/nomad/api"
)

// certificates is the folder of a cluster's TLS files, or empty for a cluster without TLS.
type certificates string

// makeCertificates has Nomad write a CA, and a certificate for each role.
func makeCertificates(ctx context.Context, nomad, dir string) (certificates, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	for _, args := range [][]string{{"ca", "create"}, {"cert", "create", "-server"}, {"cert", "create", "-client"}, {"cert", "create", "-cli"}} {
		cmd := exec.CommandContext(ctx, nomad, append([]string{"tls"}, args...)...)
		cmd.Dir = dir
		if out, err := cmd.CombinedOutput(); err != nil {
			return "", fmt.Errorf("nomad tls %v: %w: %s", args, err, out)
		}
	}
	c := certificates(dir)
	// Users who are not root need the command line's key.
	return c, os.Chmod(c.api().ClientKey, 0o644)
}

func (c certificates) file(name string) string { return filepath.Join(string(c), name+".pem") }

func (c certificates) address(port int) string {
	if c == "" {
		return "http://" + loopback(port)
	}
	return "https://" + loopback(port)
}

func (c certificates) api() *api.TLSConfig {
	if c == "" {
		return &api.TLSConfig{}
	}
	return &api.TLSConfig{CACert: c.file("nomad-agent-ca"), ClientCert: c.file("global-cli-nomad"), ClientKey: c.file("global-cli-nomad-key")}
}

// hcl is the tls block of a "server" or a "client".
func (c certificates) hcl(role string) string {
	if c == "" {
		return ""
	}
	const block = "tls {\nhttp = true\nrpc = true\nverify_server_hostname = true\nverify_https_client = true\nca_file = %q\ncert_file = %q\nkey_file = %q\n}\n"
	return fmt.Sprintf(block, c.api().CACert, c.file("global-"+role+"-nomad"), c.file("global-"+role+"-nomad-key"))
}

// Env has the variables with which Nomad's command line reaches the server, but for a token.
func (s *Server) Env() []string {
	tls := s.certificates.api()
	return []string{"NOMAD_ADDR=" + s.Address, "NOMAD_CACERT=" + tls.CACert, "NOMAD_CLIENT_CERT=" + tls.ClientCert, "NOMAD_CLIENT_KEY=" + tls.ClientKey}
}
