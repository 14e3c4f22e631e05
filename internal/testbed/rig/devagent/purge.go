package devagent

import (
	"context"
	"fmt"
	"os"
	"slices"

	"github.com/hashicorp/nomad/api"
)

// Purge removes the jobs that are pinned to this client or have an allocation
// on it, and returns once their tasks have ended and been destroyed.
func (c *Client) Purge(ctx context.Context) error {
	return c.await(ctx, func() error {
		jobs, err := c.jobs(ctx)
		if err != nil {
			return err
		}
		for _, job := range jobs {
			options := write(ctx)
			options.Namespace = job.Namespace
			how := &api.DeregisterOptions{Purge: true, NoShutdownDelay: true}
			if _, _, err := c.server.API.Jobs().DeregisterOpts(job.ID, how, options); err != nil {
				return fmt.Errorf("purging job %q: %w", job.ID, err)
			}
		}
		return c.collect(ctx)
	})
}

func (c *Client) jobs(ctx context.Context) ([]*api.JobListStub, error) {
	everywhere := query(ctx)
	everywhere.Namespace = api.AllNamespacesNamespace
	jobs, _, err := c.server.API.Jobs().List(everywhere)
	if err != nil {
		return nil, err
	}
	allocs, _, err := c.server.API.Nodes().Allocations(c.NodeID, everywhere)
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(jobs, func(job *api.JobListStub) bool {
		placed := slices.ContainsFunc(allocs, func(alloc *api.Allocation) bool {
			return alloc.JobID == job.ID && alloc.Namespace == job.Namespace
		})
		return !placed && !slices.Equal(job.Datacenters, []string{c.Name})
	}), nil
}

// collect has the client destroy its allocations, and fails while any is left.
func (c *Client) collect(ctx context.Context) error {
	// Nodes().GC always fails to decode the empty reply.
	reply, err := c.api.Raw().Response("/v1/client/gc", query(ctx))
	if err != nil {
		return err
	}
	if err := reply.Close(); err != nil {
		return err
	}
	allocs, _, err := c.server.API.Nodes().Allocations(c.NodeID, query(ctx))
	if err != nil {
		return err
	}
	for _, alloc := range allocs {
		if !alloc.ClientTerminalStatus() && !alloc.ServerTerminalStatus() {
			return fmt.Errorf("allocation %s has not been told to stop", alloc.ID)
		}
	}
	// The folder is the last thing that the client removes.
	left, err := os.ReadDir(c.AllocDir(""))
	if err != nil || len(left) == 0 {
		return err
	}
	// Nomad can leave the folder of one that is purged just as it arrives or ends. It then has no task's in it.
	dir := c.AllocDir(left[0].Name())
	inside, _ := os.ReadDir(dir) // it may just have gone
	if !slices.ContainsFunc(inside, func(e os.DirEntry) bool { return e.Name() != "alloc" && e.Name() != "gpu-reports" }) {
		_ = os.RemoveAll(dir) // the next look tells
	}
	return fmt.Errorf("allocation %s has not ended, and has %v", left[0].Name(), inside)
}
