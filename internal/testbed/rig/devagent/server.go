package devagent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/hashicorp/nomad/api"
)

// ServerConfig describes a server.
type ServerConfig struct {
	Nomad string // the nomad program, which the clients run too
	Dir   string // for the config, log and data; the caller removes it
	// PreferredPort is the HTTP port if it is free, such as Nomad's usual 4646.
	PreferredPort int
	// ACL turns ACLs on. The server's API and its clients then use a management token.
	ACL bool
	// TLS turns mutual TLS on, for the API and between the agents.
	TLS bool
	// DownAfter is about how long a client may be silent. The default of an hour keeps
	// one that is slow or stopped on purpose from losing its allocations.
	DownAfter time.Duration
}

// Server is a cluster's only server. Its methods may be called concurrently.
type Server struct {
	*agent
	API     *api.Client
	Address string // of the API and the web UI, as NOMAD_ADDR takes it
	Token   string // a management token, if ACLs are on
	rpc     string

	certificates certificates
}

// StartServer returns once the server can take clients and jobs. The context
// bounds only the start.
func StartServer(ctx context.Context, config ServerConfig) (*Server, error) {
	p, err := freePorts()
	if err != nil {
		return nil, err
	}
	if config.PreferredPort != 0 && isFree(config.PreferredPort) {
		p.http = config.PreferredPort
	}
	s := &Server{rpc: loopback(p.rpc)}
	if config.TLS {
		if s.certificates, err = makeCertificates(ctx, config.Nomad, filepath.Join(config.Dir, "tls")); err != nil {
			return nil, err
		}
	}
	s.Address = s.certificates.address(p.http)
	if s.API, err = api.NewClient(&api.Config{Address: s.Address, TLSConfig: s.certificates.api()}); err != nil {
		return nil, err
	}
	if s.agent, err = newAgent(config.Nomad, config.Dir); err != nil {
		return nil, err
	}
	if err := s.start(ctx, p, config); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *Server) start(ctx context.Context, p ports, config ServerConfig) error {
	heartbeats := `heartbeat_grace = "1h"`
	if config.DownAfter > 0 {
		heartbeats = fmt.Sprintf("heartbeat_grace = %q\nmin_heartbeat_ttl = \"1s\"", config.DownAfter)
	}
	if err := s.writeConfig("server", p, fmt.Sprintf(serverHCL, heartbeats), fmt.Sprintf(aclHCL, config.ACL), s.certificates.hcl("server")); err != nil {
		return err
	}
	if err := s.launch(nil, nil); err != nil {
		return err
	}
	// A client that registers before the keyring is ready backs off for 15 s or more.
	return s.await(ctx, func() error {
		if config.ACL && s.Token == "" {
			token, _, err := s.API.ACLTokens().Bootstrap(write(ctx))
			if err != nil {
				return err
			}
			s.Token = token.SecretID
			s.API.SetSecretID(s.Token)
		}
		keys, _, err := s.API.Keyring().List(query(ctx))
		if err == nil && len(keys) == 0 {
			return errors.New("the server has no keyring yet")
		}
		return err
	})
}

// Close stops the server. Close its clients first.
func (s *Server) Close() error {
	s.API.Close()
	// Its state is of no further use, so there is nothing to shut down in order.
	return errors.Join(s.stop(syscall.SIGKILL), os.RemoveAll(s.tmp))
}

// Parse reads a job file's text as `nomad job run` would. Variables holds the
// text of a -var-file, or nothing.
func (s *Server) Parse(hcl, variables string) (*api.Job, error) {
	job, err := s.API.Jobs().ParseHCLOpts(&api.JobsParseRequest{JobHCL: hcl, Variables: variables})
	if err != nil {
		return nil, fmt.Errorf("parsing the job: %w", err)
	}
	return job, nil
}

// Run submits a job and does not wait for it.
func (s *Server) Run(ctx context.Context, job *api.Job) error {
	if _, _, err := s.API.Jobs().Register(job, write(ctx)); err != nil {
		return fmt.Errorf("submitting the job: %w", err)
	}
	return nil
}

func query(ctx context.Context) *api.QueryOptions { return new(api.QueryOptions).WithContext(ctx) }
func write(ctx context.Context) *api.WriteOptions { return new(api.WriteOptions).WithContext(ctx) }
