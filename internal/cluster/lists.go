package cluster

import (
	"context"
	"strings"
	"sync"

	"github.com/hashicorp/nomad/api"
)

// lists are what the servers have of the whole cluster.
type lists struct {
	nodes  []*api.NodeListStub
	allocs []*api.AllocationListStub
	evals  []*api.Evaluation
	// nodesDenied is true if the token may not read nodes, and restricted if it may not be able to read every namespace.
	nodesDenied, restricted bool
}

const liveAllocs = `ClientStatus == "pending" or ClientStatus == "running" or ClientStatus == "unknown"`

func (s *survey) readLists(ctx context.Context) error {
	var (
		calls                                   sync.WaitGroup
		token                                   identity
		tokenErr, nodesErr, allocsErr, evalsErr error
	)
	calls.Go(func() { token, tokenErr = Ask(ctx, s.listLimit, api.QueryOptions{}, s.whoAmI) })
	calls.Go(func() {
		s.nodes, nodesErr = Ask(ctx, s.listLimit, api.QueryOptions{Params: map[string]string{"resources": "true"}}, s.API.Nodes().List)
	})
	calls.Go(func() {
		s.allocs, allocsErr = Ask(ctx, s.listLimit, api.QueryOptions{
			Namespace: api.AllNamespacesNamespace, Filter: liveAllocs, Params: map[string]string{"resources": "true"},
		}, s.API.Allocations().List)
	})
	calls.Go(func() {
		s.evals, evalsErr = Ask(ctx, s.listLimit, api.QueryOptions{
			Namespace: api.AllNamespacesNamespace, Params: map[string]string{"status": api.EvalStatusBlocked},
		}, s.API.Evaluations().List)
	})
	calls.Wait()

	for _, err := range []error{nodesErr, allocsErr, evalsErr} {
		if err != nil && !Denied(err) {
			return s.errUnreachable(err)
		}
	}
	s.nodesDenied, s.restricted = nodesErr != nil, !seesAll(token, tokenErr)
	// Nomad answers a list of all namespaces with an empty one, also for a token that may read none.
	if s.nodesDenied && len(s.allocs)+len(s.evals) == 0 && (!s.hasToken || tokenErr != nil) {
		return s.errDenied()
	}
	if s.restricted {
		s.lacks(onlySomeNamespaces(s.hasToken))
	}
	if s.nodesDenied {
		s.lacks(noNodeAccess)
	}
	return nil
}

// identity is what matters of a token. The library's own type panics on an answer of null.
type identity struct{ AccessorID, Type string }

func (r *Reader) whoAmI(q *api.QueryOptions) (token identity, meta *api.QueryMeta, err error) {
	meta, err = r.API.Raw().Query("/v1/acl/token/self", &token, q)
	return token, meta, err
}

// seesAll is true for a management token, and where ACLs are off, which older Nomads say with an error.
func seesAll(token identity, err error) bool {
	if err != nil {
		return strings.Contains(err.Error(), "ACL support disabled")
	}
	return token.Type == "management" || token.AccessorID == "acls-disabled"
}
