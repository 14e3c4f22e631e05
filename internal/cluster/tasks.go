package cluster

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

const starting = "starting"

// found is a task on its way into the view.
type found struct {
	Task
	node *Node
	// cards are those that Nomad has reserved, until the report says.
	cards []string
	// devices counts what Nomad has reserved, by card.
	devices map[string]int
	// movable is true if it holds shares as nvidia/gpu, which the node may have moved to other cards.
	movable bool
	// mayBeWhole is true if, for all that the token may read, its cards are nomad-device-nvidia's. Such a task has no report.
	mayBeWhole bool
	// folderTaken is true if a task has the name of the reports' folder, so that what is in it is the job's own.
	folderTaken bool
	started     time.Time
	lastEvent   string
	// unread is why it has no report.
	unread error
}

// findTasks lists the tasks that want a GPU, oldest first. Only a task's job says whether it has a `gpu` block.
func (s *survey) findTasks(ctx context.Context) (tasks []*found) {
	nodes := map[string]*Node{}
	for _, n := range s.Nodes {
		nodes[n.ID] = n
	}
	allocs := slices.DeleteFunc(s.allocs, func(a *api.AllocationListStub) bool { return !s.nodesDenied && nodes[a.NodeID] == nil })
	slices.SortFunc(allocs, func(a, b *api.AllocationListStub) int {
		return cmp.Or(cmp.Compare(a.CreateIndex, b.CreateIndex), cmp.Compare(a.ID, b.ID))
	})
	s.loadJobsOf(ctx, allocs)
	for _, a := range allocs {
		group := groupOf(s.jobs[a.EvalID], a.TaskGroup)
		if group == nil {
			if n := nodes[a.NodeID]; n != nil {
				n.Partial = true
			}
			continue
		}
		for _, spec := range group.Tasks {
			if len(reservedFor(a, spec.Name)) == 0 && !hasGPUBlock(spec) {
				continue
			}
			if nodes[a.NodeID] == nil {
				nodes[a.NodeID] = newNode(a.NodeID, a.NodeName, Unknown)
				s.Nodes = append(s.Nodes, nodes[a.NodeID])
			}
			if t := nodes[a.NodeID].meet(a, group, spec); t != nil {
				tasks = append(tasks, t)
			}
		}
	}
	return tasks
}

// loadJobsOf asks for an allocation and not for its job, which may have a newer version by now.
func (s *survey) loadJobsOf(ctx context.Context, allocs []*api.AllocationListStub) {
	var sources []jobSource
	for _, a := range allocs {
		sources = append(sources, jobSource{a.EvalID, a.Namespace, func(q *api.QueryOptions) (*api.Job, *api.QueryMeta, error) {
			alloc, meta, err := s.API.Allocations().Info(a.ID, q)
			if err != nil {
				return nil, nil, err
			}
			return alloc.Job, meta, nil
		}})
	}
	s.loadJobs(ctx, sources)
}

func groupOf(job *api.Job, name string) *api.TaskGroup {
	if job == nil {
		return nil
	}
	return job.LookupTaskGroup(name)
}

func hasGPUBlock(spec *api.Task) bool { return spec.Driver == driverName && spec.Config["gpu"] != nil }

func reservedFor(a *api.AllocationListStub, task string) []*api.AllocatedDeviceResource {
	if a.AllocatedResources == nil || a.AllocatedResources.Tasks[task] == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(a.AllocatedResources.Tasks[task].Devices), func(d *api.AllocatedDeviceResource) bool { return !isGPU(d.Vendor, d.Type) })
}

// meet counts the task's devices, and returns it unless it has ended.
func (n *Node) meet(a *api.AllocationListStub, group *api.TaskGroup, spec *api.Task) *found {
	t := &found{
		Task: Task{Task: control.Task{Namespace: a.Namespace, Job: a.JobID, Name: spec.Name, Alloc: a.ID}, State: starting}, node: n, devices: map[string]int{},
		folderTaken: slices.ContainsFunc(group.Tasks, func(other *api.Task) bool { return other.Name == control.ReportFolder }),
	}
	if spec.Driver != driverName {
		t.Driver = spec.Driver
	}
	reports := hasGPUBlock(spec)
	for _, d := range reservedFor(a, spec.Name) {
		for _, id := range d.DeviceIDs {
			c := n.card(cardOf(id))
			count := c.countOf(d.Type)
			t.cards, reports = append(t.cards, c.UUID), reports || count != c.Whole
			t.devices[c.UUID]++
			t.mayBeWhole = n.Status == Unknown && id == c.UUID && !hasGPUBlock(spec)
			// Nomad hands the devices on once it wants the allocation stopped, and not when one of its tasks ends.
			if a.DesiredStatus == api.AllocDesiredStatusRun {
				count.DevicesInUse++
				if n.withdrawn[id] {
					count.Devices++
				}
				t.movable = d.Type == model.NVIDIAType && count != c.Whole
			}
		}
	}
	state := cmp.Or(a.TaskStates[spec.Name], &api.TaskState{})
	switch state.State {
	case "dead":
		return nil
	case "running":
		t.State, t.started = Unknown, state.StartedAt
		if !reports && n.reachable() {
			t.State = control.Running
		}
	default:
		if spec.Lifecycle != nil && spec.Lifecycle.Hook == api.TaskLifecycleHookPoststop {
			return nil // its turn may be months away
		}
	}
	for _, e := range state.Events {
		if e.Type == api.TaskDriverMessage {
			t.lastEvent = e.DisplayMessage
		}
	}
	return t
}

// place puts the task in the node's queue, on its cards, or among the others.
func (t *found) place() {
	n := t.node
	if t.State == Unknown {
		n.Partial, t.LastEvent = true, t.lastEvent
	}
	if t.movable && t.Share != nil && len(t.cards) > 0 {
		for uuid, count := range t.devices {
			n.card(uuid).DevicesInUse -= count
		}
		for _, uuid := range t.cards {
			n.card(uuid).DevicesInUse++
		}
		t.devices = nil
	}
	switch {
	// A victim that waits for its rerun keeps its cards, and is in no queue.
	case t.State == control.Waiting && len(t.cards) == 0:
		n.Queue = append(n.Queue, t.Task)
	case len(t.cards) == 0, t.State == starting, t.State == control.Ended:
		n.Other = append(n.Other, t.Task)
	default:
		for _, uuid := range slices.Compact(slices.Sorted(slices.Values(t.cards))) {
			n.card(uuid).add(t.on(uuid))
		}
	}
}

// on is the task as one of its cards has it. Another driver's may have unequal shares, and its report gives the largest.
func (t *found) on(uuid string) Task {
	task := t.Task
	if t.Driver != "" && t.Share != nil && t.devices[uuid] > 0 {
		task.Share = new(*t.Share * size.MiB(t.devices[uuid]) / size.MiB(slices.Max(slices.Collect(maps.Values(t.devices)))))
	}
	return task
}

func (c *Card) add(t Task) {
	if t.State == control.Asleep {
		c.Asleep = append(c.Asleep, t)
		return
	}
	if c.Holders = append(c.Holders, t); t.Share != nil {
		c.Booked += *t.Share
	}
}
