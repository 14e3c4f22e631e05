package cluster

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"
)

// Nomad is a connection to the cluster, as the user's variables describe it.
type Nomad struct {
	API *api.Client
	// Namespace is $NOMAD_NAMESPACE, or Nomad's default.
	Namespace string
	// address has no password.
	address  string
	hasToken bool
	// listLimit bounds a call that the servers answer.
	listLimit time.Duration
}

// Connect takes its address, token, namespace and TLS files from the same variables as `nomad`. It makes no call.
func Connect() (*Nomad, error) {
	config := api.DefaultConfig()
	address, err := url.Parse(config.Address)
	if err != nil || !slices.Contains([]string{"http", "https", "unix"}, address.Scheme) {
		return nil, errBadAddress
	}
	client, err := api.NewClient(config)
	if err != nil {
		return nil, errTLSFiles(err)
	}
	return &Nomad{
		API: client, Namespace: cmp.Or(config.Namespace, api.DefaultNamespace),
		address: address.Redacted(), hasToken: config.SecretID != "", listLimit: 10 * time.Second,
	}, nil
}

// Parse has the servers read a jobspec.
func (n *Nomad) Parse(ctx context.Context, hcl string) (*api.Job, error) {
	ctx, cancel := context.WithTimeout(ctx, n.listLimit)
	defer cancel()
	// The library's own call takes no context.
	var job api.Job
	if _, err := n.API.Raw().Write("/v1/jobs/parse", api.JobsParseRequest{JobHCL: hcl}, &job, new(api.WriteOptions).WithContext(ctx)); err != nil {
		return nil, n.Explain(err)
	}
	return &job, nil
}

// Plan asks the scheduler about a job, and changes nothing. It returns why each group that Nomad could not place now was not.
// Unlike the list of nodes, a plan needs only the right to submit jobs.
func (n *Nomad) Plan(ctx context.Context, job *api.Job) (map[string]*api.AllocationMetric, error) {
	ctx, cancel := context.WithTimeout(ctx, n.listLimit)
	defer cancel()
	plan, _, err := n.API.Jobs().Plan(job, false, new(api.WriteOptions).WithContext(ctx))
	if err != nil {
		return nil, n.Explain(err)
	}
	return plan.FailedTGAllocs, nil
}

// RuledOut reports whether a plan found no node that could take the group, even if it were empty.
// It goes by the nodes that were filtered, as Nomad does not always count one with full cards as exhausted.
func RuledOut(m *api.AllocationMetric) bool { return m != nil && m.NodesFiltered == m.NodesEvaluated }

// Explain names the cause and the fix for a call that failed while it planned or submitted a job.
func (n *Nomad) Explain(err error) error {
	switch {
	case Denied(err) && !n.hasToken:
		return fmt.Errorf("Nomad at %s has ACLs on, and NOMAD_TOKEN is not set: set it to the secret ID of a token that may submit jobs", n.address)
	case Denied(err):
		return fmt.Errorf("Nomad at %s does not let NOMAD_TOKEN submit this job in namespace %q: set NOMAD_NAMESPACE to your own, "+
			"and check that the token is valid and may mount the job's volumes", n.address, n.Namespace)
	case statusCode(err) >= http.StatusBadRequest && !NotFound(err) && !strings.Contains(err.Error(), "HTTPS server") && !strings.Contains(err.Error(), "leader"):
		return fmt.Errorf("Nomad at %s refuses the job: %.500s", n.address, strings.Join(strings.Fields(err.Error()), " "))
	}
	return n.errUnreachable(err)
}

// readFile returns up to limit bytes of an allocation's file that has a known start.
// It goes through NOMAD_ADDR. The library's own call dials the node first, which a laptop seldom reaches.
func (n *Nomad) readFile(ctx context.Context, namespace, alloc, file, start string, limit int64) ([]byte, error) {
	options := api.QueryOptions{Namespace: namespace, Params: map[string]string{"path": file, "offset": "0", "limit": fmt.Sprint(limit)}}
	body, err := n.API.Raw().Response("/v1/client/fs/readat/"+alloc, options.WithContext(ctx))
	if err != nil {
		return nil, err
	}
	defer func() { _ = body.Close() }()
	text, err := io.ReadAll(io.LimitReader(body, limit))
	// This call has status 200 whatever happens, and Nomad's error in place of the file.
	if err == nil && !bytes.HasPrefix(text, []byte(start)) {
		return nil, fmt.Errorf("%.300s", bytes.TrimSpace(text))
	}
	return text, err
}
