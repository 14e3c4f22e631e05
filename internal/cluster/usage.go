package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/nomad/api"
	"golang.org/x/sync/errgroup"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/usage"
)

// maxAnswer is well above the largest that a driver writes for names of ordinary length.
const maxAnswer = 512 << 20

// Usage is what `gpushare usage -cluster -json` prints, so its JSON names are a promise.
type Usage struct {
	usage.Report
	// Namespace is the only one that was counted, or empty for all.
	Namespace string `json:"namespace"`
	// Partial is true if the sums are known to lack runs.
	Partial bool `json:"partial"`
	// AllNodesKnown is false if a node can be missing from both the sums and Nodes.
	AllNodesKnown bool         `json:"all_nodes_known"`
	Nodes         []*UsageNode `json:"nodes"`
}

// UsageNode is a node that has gpushare.
type UsageNode struct {
	ID       string `json:"id"`
	Name     string `json:"name"`
	Answered bool   `json:"answered"`
	// Problem says why the sums lack its runs, or some of them.
	Problem string `json:"problem,omitempty"`

	// alloc is empty if Nomad did not place the job there.
	alloc string
	// settled is true once that allocation has answered or failed.
	settled bool
	// from, until, oneNamespace and shortened are those of its answer.
	from, until             time.Time
	oneNamespace, shortened bool
}

// poll is the work of one call of Nomad.Usage.
type poll struct {
	*Nomad
	job *api.Job
	roll
	// nodes are by id.
	nodes map[string]*UsageNode

	merging sync.Mutex
	sums    *usage.Summary
}

// Usage sums up the runs of all nodes that answer within the wait. A short job carries the question to each.
func (n *Nomad) Usage(ctx context.Context, q usage.Query, wait time.Duration) (u Usage, err error) {
	if n.Namespace == api.AllNamespacesNamespace {
		return u, errors.New(`NOMAD_NAMESPACE is "*", and the question is a job in one namespace: set it to your own, or to one that the agents' usage_readers lists`)
	}
	p := &poll{Nomad: n, nodes: map[string]*UsageNode{}, sums: usage.NewSummary(q)}
	p.job = usageJob(n.Namespace, p.sums.From, q.Until, q.By)
	eval, err := p.submit(ctx)
	defer func() { err = errors.Join(err, p.remove(ctx, eval != "")) }()
	if err != nil {
		return u, err
	}
	patience, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	var chores sync.WaitGroup
	chores.Go(func() { p.removeAbandoned(patience) })
	if err = p.awaitPlacement(patience, eval); err == nil {
		chores.Go(func() { p.roll = p.callRoll(ctx) })
		err = p.collect(patience)
	}
	chores.Wait()
	if ctx.Err() != nil {
		return u, errors.New("interrupted")
	} else if err != nil {
		return u, err
	}
	return p.result(wait)
}

// awaitPlacement returns once the job has all the allocations that it will get.
func (p *poll) awaitPlacement(ctx context.Context, evalID string) error {
	for options, status := (api.QueryOptions{}), api.EvalStatusPending; status == api.EvalStatusPending; {
		eval, meta, err := p.API.Evaluations().Info(evalID, options.WithContext(ctx))
		if ctx.Err() != nil {
			return errors.New("Nomad's scheduler has not come to the question in time: try again with a longer -wait")
		} else if err != nil {
			return p.Explain(err)
		}
		status, options.WaitIndex = eval.Status, meta.LastIndex
	}
	return nil
}

// collect reads each node's answer as it comes, until all have or the context ends.
func (p *poll) collect(ctx context.Context) error {
	var reads errgroup.Group
	reads.SetLimit(parallel)
	defer func() { _ = reads.Wait() }() // none fails
	for options, waiting := (api.QueryOptions{}), true; waiting; {
		allocs, meta, err := p.API.Jobs().Allocations(*p.job.ID, false, options.WithContext(ctx))
		if err != nil && ctx.Err() != nil && len(p.nodes) > 0 {
			return nil
		} else if err != nil {
			return p.Explain(err)
		}
		waiting, options.WaitIndex = false, meta.LastIndex
		for _, a := range allocs {
			// A node counts once, even if Nomad places the job there again.
			node := cmp.Or(p.nodes[a.NodeID], &UsageNode{ID: a.NodeID, Name: a.NodeName, alloc: a.ID})
			if p.nodes[a.NodeID] = node; node.settled || node.alloc != a.ID {
				continue
			}
			switch {
			case hasAnswered(a):
				node.settled = true
				reads.Go(func() error { p.read(ctx, node); return nil })
			case a.ClientStatus == api.AllocClientStatusPending, a.ClientStatus == api.AllocClientStatusRunning:
				waiting = true
			default:
				node.settled, node.Problem = true, whyFailed(a)
			}
		}
	}
	return nil
}

func hasAnswered(a *api.AllocationListStub) bool {
	for _, state := range a.TaskStates {
		if slices.ContainsFunc(state.Events, func(e *api.TaskEvent) bool { return e.DriverMessage == usage.Answered }) {
			return true
		}
	}
	return a.ClientStatus == api.AllocClientStatusComplete
}

func (p *poll) read(ctx context.Context, node *UsageNode) {
	var answer *usage.Summary
	text, err := p.readFile(ctx, p.Namespace, node.alloc, path.Join(control.ReportFolder, usage.AnswerFile), usage.AnswerStart, maxAnswer)
	if err == nil {
		answer, err = usage.DecodeAnswer(text)
	}
	switch {
	case err == nil:
	case Denied(err):
		node.Problem = "the token may not read its answer: it needs the capability read-fs"
		return
	default:
		node.Problem = "its answer could not be read: " + Cause(err)
		return
	}
	node.Answered, node.from, node.until, node.oneNamespace, node.shortened = true, answer.From, answer.Until, answer.Namespace != "", answer.Shortened
	if answer.Incomplete {
		node.Problem = "it has lost runs: `sudo gpushare status` on the node says why"
	}
	p.merging.Lock()
	defer p.merging.Unlock()
	p.sums.Merge(node.ID, answer)
}

// whyFailed goes by the event that failed the task.
func whyFailed(a *api.AllocationListStub) string {
	for _, state := range a.TaskStates {
		for _, event := range state.Events {
			switch text := cmp.Or(event.ValidationError, event.DriverError, event.SetupError, event.Details["exit_message"]); {
			case event.ValidationError != "" && strings.Contains(text, `"usage"`):
				return "its gpushare is too old for this: upgrade it, or run `sudo gpushare usage` on the node"
			case text != "":
				return text
			}
		}
	}
	return "Nomad has its allocation as " + a.ClientStatus
}

func (p *poll) result(wait time.Duration) (Usage, error) {
	u := Usage{AllNodesKnown: p.listed, Nodes: []*UsageNode{}}
	unnamed := p.addUnasked(p.nodes)
	names := map[string]int{}
	for _, node := range p.nodes {
		u.Nodes = append(u.Nodes, node)
		names[node.Name]++
	}
	if len(u.Nodes)+len(unnamed) == 0 {
		return u, errors.New("no node that takes jobs runs gpushare. On a node that should, `gpushare doctor` says why")
	}
	slices.SortFunc(u.Nodes, func(a, b *UsageNode) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.ID, b.ID)) })
	var answered, narrow, shortened []string
	for _, node := range u.Nodes {
		if names[node.Name] > 1 {
			node.Name += fmt.Sprintf(" (%.8s)", node.ID)
		}
		if node.alloc != "" && !node.settled {
			node.Problem = fmt.Sprintf("it did not answer within %s: it may be frozen, cut off or busy. -wait gives it longer", wait)
		}
		if u.Partial = u.Partial || node.Problem != ""; !node.Answered {
			continue
		}
		// The window is the widest that a node has counted.
		if len(answered) == 0 || node.from.Before(p.sums.From) {
			p.sums.From = node.from
		}
		if node.until.After(p.sums.Until) {
			p.sums.Until = node.until
		}
		if answered = append(answered, node.Name); node.oneNamespace {
			narrow = append(narrow, node.Name)
		}
		if node.shortened {
			shortened = append(shortened, node.Name)
		}
	}
	// Nodes with the same retention cut the window at nearly the same moment, and the title then shows what was counted.
	u.Partial = u.Partial || slices.ContainsFunc(u.Nodes, func(n *UsageNode) bool { return n.shortened && n.from.Sub(p.sums.From) > time.Hour })
	u.Report = p.sums.Report()
	for i, row := range u.Rows {
		if row.Node != "" {
			u.Rows[i].Node = p.nodes[row.Node].Name
		}
	}
	u.Partial, u.Notes = u.Partial || len(unnamed) > 0, append(u.Notes, unnamed...)
	if len(narrow) == len(answered) {
		u.Namespace = p.Namespace
	} else if len(narrow) > 0 {
		u.Partial = true
		u.Notes = append(u.Notes, fmt.Sprintf("Only namespace %q is counted on %s: add it to usage_readers there too.", p.Namespace, some(narrow)))
	}
	if len(shortened) > 0 {
		u.Notes = append(u.Notes, fmt.Sprintf("The window is cut to the agent's usage_retention on %s.", some(shortened)))
	}
	if !p.listed {
		unseen := "down, draining or ineligible"
		if p.healthy+p.unhealthy == 0 {
			unseen = "full, unhealthy, " + unseen
		}
		u.Notes = append(u.Notes, fmt.Sprintf("Nodes that are %s can be missing without a mention: %s.", unseen, p.unlisted))
	}
	return u, nil
}
