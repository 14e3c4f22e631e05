package cluster

import (
	"context"
	"fmt"
	"slices"

	"github.com/hashicorp/nomad/api"

	"github.com/gpushare/gpushare/internal/plural"
)

const (
	// maxLooks bounds the allocations that are read to learn which nodes have gpushare.
	maxLooks = 50

	nodeIsFull      = "it has no room for the smallest job: 1 MHz, 10 MB of RAM and 10 MB of disk"
	nodeWasNotAsked = "it has had this namespace's jobs, and now takes none: it is down, draining, ineligible, full or unhealthy"
)

// roll is what the token can learn of the nodes that should answer.
type roll struct {
	// listed is true if known has every node that runs gpushare. Otherwise unlisted says why not.
	listed   bool
	unlisted string
	// known has, for each node, the problem that it has if the job is not placed there.
	known []*UsageNode
	// healthy and unhealthy count the drivers of the nodes that take jobs, where the nodes are not listed.
	healthy, unhealthy int
}

func (p *poll) callRoll(ctx context.Context) (r roll) {
	ctx, cancel := context.WithTimeout(ctx, p.listLimit)
	defer cancel()
	stubs, err := Ask(ctx, p.listLimit, api.QueryOptions{}, p.API.Nodes().List)
	if err != nil {
		if r.unlisted = "the token lacks node:read"; !Denied(err) {
			r.unlisted = "the nodes could not be listed: " + Cause(err)
		}
		r.healthy, r.unhealthy = p.countDrivers(ctx)
		r.known = p.nodesWithOurTasks(ctx)
		return r
	}
	r.listed = true
	for _, stub := range stubs {
		driver := stub.Drivers[driverName]
		if driver == nil || !driver.Detected {
			continue
		}
		node := &UsageNode{ID: stub.ID, Name: stub.Name, Problem: nodeIsFull}
		if status := statusOf(stub); status != api.NodeStatusReady {
			node.Problem = fmt.Sprintf("it is %s, so Nomad gives it no job", status)
		} else if !driver.Healthy {
			node.Problem = "its driver is unhealthy, so Nomad gives it no job: " + driver.HealthDescription
		}
		r.known = append(r.known, node)
	}
	return r
}

// countDrivers plans a job that no node suits, since only then does Nomad say how many nodes it ruled out, and why.
func (p *poll) countDrivers(ctx context.Context) (healthy, unhealthy int) {
	// A constraint on a unique attribute makes Nomad judge each node, and not one of each class.
	never := api.NewConstraint("${node.unique.id}", "=", "none")
	job := usageJob(p.Namespace, p.sums.From, p.sums.Until, p.sums.By)
	job.Type, job.TaskGroups[0].Constraints = new(api.JobTypeBatch), []*api.Constraint{never}
	job.Constraints = []*api.Constraint{api.NewConstraint("${attr.driver."+driverName+"}", api.ConstraintAttributeIsSet, "")}
	failed, _ := p.Plan(ctx, job) // the notes say that nodes can be missing
	for _, metric := range failed {
		healthy, unhealthy = metric.ConstraintFiltered["${node.unique.id} = none"], metric.ConstraintFiltered["missing drivers"]
	}
	return healthy, unhealthy
}

// nodesWithOurTasks names the nodes on which Nomad remembers a gpushare task of this namespace.
func (p *poll) nodesWithOurTasks(ctx context.Context) (nodes []*UsageNode) {
	allocs, _ := Ask(ctx, p.listLimit, api.QueryOptions{Params: map[string]string{"task_states": "false"}}, p.API.Allocations().List)
	named := map[string]bool{}
	for _, a := range allocs {
		named[a.NodeID] = named[a.NodeID] || a.JobID == *p.job.ID
	}
	// The list does not say which driver a task has, so one allocation of each group is read.
	hasDriver := map[[2]string]bool{}
	for _, stub := range allocs {
		group := [2]string{stub.JobID, stub.TaskGroup}
		if _, looked := hasDriver[group]; !looked && !named[stub.NodeID] && len(hasDriver) < maxLooks {
			a, _, err := p.API.Allocations().Info(stub.ID, new(api.QueryOptions).WithContext(ctx))
			hasDriver[group] = err == nil && slices.ContainsFunc(a.GetTaskGroup().Tasks, func(t *api.Task) bool { return t.Driver == driverName })
		}
		if !named[stub.NodeID] && hasDriver[group] {
			named[stub.NodeID], nodes = true, append(nodes, &UsageNode{ID: stub.NodeID, Name: stub.NodeName, Problem: nodeWasNotAsked})
		}
	}
	return nodes
}

// addUnasked adds the nodes that got no job. It returns notes on those that it can only count.
func (r roll) addUnasked(asked map[string]*UsageNode) (notes []string) {
	if full := r.healthy - len(asked); full > 0 {
		notes = append(notes, fmt.Sprintf("The sums lack %s with no room for the smallest job.", plural.Count(full, "node")))
	}
	if r.unhealthy > 0 {
		notes = append(notes, fmt.Sprintf("The sums lack %s whose driver is unhealthy.", plural.Count(r.unhealthy, "node")))
	}
	for _, node := range r.known {
		if asked[node.ID] == nil {
			asked[node.ID] = node
		}
	}
	return notes
}
