package cluster

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/gpushare/gpushare/fingerprint"
)

// addBlocked lists the groups that wait in Nomad for a GPU, longest wait first.
func (s *survey) addBlocked(ctx context.Context) {
	evals := s.blockedGPUJobs(ctx)
	// An evaluation's own count is not kept up as allocations are placed.
	summaries, errs := make([]*api.JobSummary, len(evals)), make([]error, len(evals))
	each(evals, func(i int, e *api.Evaluation) {
		summaries[i], errs[i] = Ask(ctx, s.callLimit, api.QueryOptions{Namespace: e.Namespace}, func(q *api.QueryOptions) (*api.JobSummary, *api.QueryMeta, error) {
			return s.API.Jobs().Summary(e.JobID, q)
		})
	})
	s.noteUnreadJobs(errs)

	var demands []demand
	for i, e := range evals {
		job := s.jobs[e.ID]
		for _, group := range job.TaskGroups {
			if summaries[i] == nil || summaries[i].Summary[*group.Name].Queued == 0 || !wantsGPU(group) {
				continue
			}
			d := demandOf(job, group)
			d.nodeID = e.NodeID
			b := Blocked{
				Namespace: e.Namespace, Job: e.JobID, Group: *group.Name, Count: summaries[i].Summary[*group.Name].Queued,
				Since: time.Unix(0, e.CreateTime), Requests: []Request{}, Reason: SchedulersReason(e.FailedTGAllocs[*group.Name]),
			}
			for _, device := range d.devices {
				b.Requests = append(b.Requests, Request{device.Name, countOf(device)})
			}
			s.Blocked, demands = append(s.Blocked, b), append(demands, d)
		}
	}
	hosts := s.readHosts(ctx, demands)
	for i, d := range demands {
		switch b := &s.Blocked[i]; {
		case len(d.devices) == 0:
		case s.nodesDenied:
			b.Fit, b.FitReason = Unknown, fitNeedsNodeAccess
		default:
			b.Fit, b.FitReason = d.fit(hosts)
		}
	}
}

// blockedGPUJobs returns the oldest blocked evaluation of each job that wants a GPU.
func (s *survey) blockedGPUJobs(ctx context.Context) []*api.Evaluation {
	slices.SortFunc(s.evals, func(a, b *api.Evaluation) int {
		return cmp.Or(cmp.Compare(a.CreateTime, b.CreateTime), cmp.Compare(a.ID, b.ID))
	})
	var (
		evals   []*api.Evaluation
		sources []jobSource
		seen    = map[[2]string]bool{}
	)
	for _, e := range s.evals {
		if job := [2]string{e.Namespace, e.JobID}; !seen[job] {
			seen[job], evals = true, append(evals, e)
			sources = append(sources, jobSource{e.ID, e.Namespace, func(q *api.QueryOptions) (*api.Job, *api.QueryMeta, error) {
				return s.API.Jobs().Info(e.JobID, q)
			}})
		}
	}
	s.loadJobs(ctx, sources)
	return slices.DeleteFunc(evals, func(e *api.Evaluation) bool {
		return s.jobs[e.ID] == nil || !slices.ContainsFunc(s.jobs[e.ID].TaskGroups, wantsGPU)
	})
}

func wantsGPU(group *api.TaskGroup) bool {
	return slices.ContainsFunc(group.Tasks, func(t *api.Task) bool { return hasGPUBlock(t) || len(requestsOf(t)) > 0 })
}

// readHosts lists the nodes that offer devices. It reads their attributes only if some constraint needs them.
func (s *survey) readHosts(ctx context.Context, demands []demand) (hosts []host) {
	for _, stub := range s.nodes {
		h := host{NodeListStub: stub}
		for _, group := range devicesOf(stub) {
			h.cards = append(h.cards, only(*group, func(i *api.NodeDevice) bool { return !fingerprint.IsExtra(i.ID) }))
		}
		if len(h.cards) > 0 {
			hosts = append(hosts, h)
		}
	}
	if slices.ContainsFunc(demands, func(d demand) bool { return len(d.devices) > 0 && len(d.constraints) > 0 }) {
		each(hosts, func(i int, h host) {
			// Without an answer, the fit is unknown.
			hosts[i].full, _ = Ask(ctx, s.callLimit, api.QueryOptions{}, func(q *api.QueryOptions) (*api.Node, *api.QueryMeta, error) {
				return s.API.Nodes().Info(h.ID, q)
			})
		})
	}
	return hosts
}

// SchedulersReason says why Nomad found no node for a group.
func SchedulersReason(m *api.AllocationMetric) string {
	if m == nil {
		return ""
	}
	if m.NodesEvaluated == 0 {
		return noEligibleNode
	}
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(m.DimensionExhausted)) {
		parts = append(parts, exhausted(name, m.DimensionExhausted[name]))
	}
	for _, name := range slices.Sorted(maps.Keys(m.ConstraintFiltered)) {
		parts = append(parts, ruledOut(name, m.ConstraintFiltered[name]))
	}
	return strings.Join(parts, "; ")
}
