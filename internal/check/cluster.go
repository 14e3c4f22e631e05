package check

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"slices"
	"sort"
	"strconv"

	"github.com/hashicorp/nomad/api"

	"github.com/gpushare/gpushare/internal/cluster"
	"github.com/gpushare/gpushare/internal/jobspec"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/plural"
	"github.com/gpushare/gpushare/internal/size"
)

// This file asks the cluster whether some node has what a task needs. A user may seldom read
// the nodes, so each question is a plan of a job whose constraints only such a node meets.

// place is where a task would be submitted. The namespace and the region are empty unless the job has its own.
type place struct{ namespace, region, driver string }

// need is a share, or a device, that a task asks for.
type need struct {
	file *file
	place
	// ask returns the line and the text of a mistake, or no text.
	ask func(*scheduler) (int, string)
}

// AskCluster adds the sizes, pools and devices that no node has, or else says in Skipped why it could not.
func (c *Checker) AskCluster(ctx context.Context) {
	schedulers := map[place]*scheduler{}
	for _, n := range c.needs {
		if schedulers[n.place] == nil {
			schedulers[n.place] = connect(ctx, n.place)
		}
		s := schedulers[n.place]
		if line, text := n.ask(s); s.err != nil {
			c.SkipCluster(s.err.Error())
		} else if text != "" {
			n.file.failf(line, "%s", text)
		}
	}
}

// SkipCluster says why no cluster is asked, if there is anything to ask.
func (c *Checker) SkipCluster(why string) {
	if len(c.needs) > 0 {
		c.skip("whether some card has the sizes, pools and devices (" + why + ")")
	}
}

func (n need) ofShare(j jobspec.Job, gpu *item, devices []device) []need {
	r := j.Request
	if r.Count == 0 || r.Pool == jobspec.Unknown || len(devices) > 0 && (r.Count == 1 || r.Pool == "") {
		return nil
	}
	n.ask = func(s *scheduler) (int, string) {
		switch cards := most(r.Count, func(count int) bool { return s.hasCards(r.Pool, count, 0) }); {
		case len(devices) > 0 && cards > 0 && cards < r.Count:
			return devices[cards].line, fmt.Sprintf("each of the %d `device` blocks needs a card of its own, but pool %q has at most %s on one node: remove blocks",
				r.Count, r.Pool, plural.Count(cards, "card"))
		case len(devices) > 0:
		case cards == 0:
			return gpu.first("pool").line, fmt.Sprintf("pool %q has no cards on any node that takes jobs: set gpu.pool to one that `gpushare status -cluster` shows", r.Pool)
		case j.Clamp:
		case cards < r.Count:
			return gpu.first("count").line, fmt.Sprintf("gpu.count = %d, but pool %q has at most %s on one node: %s", r.Count, r.Pool, plural.Count(cards, "card"), jobspec.AskForLess)
		default:
			if largest := size.MiB(most(int(r.Memory), func(mib int) bool { return s.hasCards(r.Pool, r.Count, mib) })); largest < r.Memory {
				return gpu.first("memory").line, fmt.Sprintf("gpu.memory is %s, but the most that pool %q can give on any node is %s: %s", r.Memory, r.Pool, largest, jobspec.AskForLess)
			}
		}
		return 0, ""
	}
	return []need{n}
}

func (n need) ofDevice(d device) need {
	n.ask = func(s *scheduler) (int, string) {
		offered := func(constraints ...*api.Constraint) bool { return s.meet(probe{d.name, constraints}) > 0 }
		if !offered(d.constraints...) {
			if offered() {
				return d.line, fmt.Sprintf("no card meets the constraints in device %q: loosen them", d.name)
			}
			return d.line, fmt.Sprintf("no node that takes jobs offers the device %q: ask for one that `gpushare status -cluster` shows, or with a `gpu` block", d.name)
		}
		// largest is 0 for nomad-device-nvidia's devices, which lack the attribute.
		largest := most(d.Count, func(count int) bool {
			constraints := slices.Clone(d.constraints)
			for _, limit := range model.CountLimits(d.Type) {
				constraints = append(constraints, atLeast("${device.attr."+limit+"}", count))
			}
			return offered(constraints...)
		})
		if largest > 0 && largest < d.Count {
			return d.line, fmt.Sprintf("device %q has count = %d, but the most that one block can get is %d: lower the count", d.name, d.Count, largest)
		}
		return 0, ""
	}
	return n
}

// most returns the largest number up to asked that is possible, or 0.
func most(asked int, possible func(int) bool) int {
	if asked == 0 || possible(asked) {
		return asked
	}
	return sort.Search(asked-1, func(n int) bool { return !possible(n + 1) })
}

func atLeast(attribute string, n int) *api.Constraint {
	return api.NewConstraint(attribute, ">=", strconv.Itoa(n))
}

// scheduler answers "no" to everything after its first error.
type scheduler struct {
	ctx     context.Context
	nomad   *cluster.Nomad
	driver  string
	answers map[string]int
	err     error
}

func connect(ctx context.Context, p place) *scheduler {
	s := &scheduler{ctx: ctx, driver: p.driver, answers: map[string]int{}}
	if s.nomad, s.err = cluster.Connect(); s.err != nil {
		return s
	}
	s.nomad.Namespace = cmp.Or(p.namespace, s.nomad.Namespace)
	s.nomad.API.SetNamespace(s.nomad.Namespace)
	if p.region != "" {
		s.nomad.API.SetRegion(p.region)
	}
	if s.meet(probe{}) == 0 && s.err == nil {
		s.err = fmt.Errorf("no node that takes jobs has the driver %q", p.driver)
	}
	return s
}

// probe has constraints on a device, or on the node if it names no device.
type probe struct {
	Device      string
	Constraints []*api.Constraint
}

// hasCards asks about each index of a card. Indexes that match on different nodes add up, so it may wrongly say yes, but never no.
func (s *scheduler) hasCards(pool string, count, mib int) bool {
	var probes []probe
	for index := range maxCards {
		card := fmt.Sprintf("${attr.driver.gpushare.card.%d.", index)
		probes = append(probes, probe{Constraints: []*api.Constraint{
			api.NewConstraint(card+"pool}", "=", pool), atLeast(card+"usable_mib}", mib), atLeast("${attr.driver.gpushare.cards}", count),
		}})
	}
	return s.meet(probes...) >= min(count, maxCards)
}

// meet counts the probes that some node meets, whether or not it has room now.
func (s *scheduler) meet(probes ...probe) int {
	key, _ := json.Marshal(probes)
	if answer, asked := s.answers[string(key)]; asked || s.err != nil {
		return answer
	}
	name := "gpushare-check-" + rand.Text()
	job := &api.Job{ID: &name, Type: new(api.JobTypeBatch), Namespace: &s.nomad.Namespace, Datacenters: []string{"*"}, NodePool: new(api.NodePoolAll)}
	for i, p := range probes {
		task := &api.Task{Name: "probe", Driver: s.driver, Constraints: p.Constraints}
		if p.Device != "" {
			task.Constraints, task.Resources = nil, &api.Resources{Devices: []*api.RequestedDevice{{Name: p.Device, Constraints: p.Constraints}}}
		}
		job.AddTaskGroup(api.NewTaskGroup(strconv.Itoa(i), 1).AddTask(task))
	}
	var failed map[string]*api.AllocationMetric
	failed, s.err = s.nomad.Plan(s.ctx, job)
	met := len(probes)
	for _, why := range failed {
		if cluster.RuledOut(why) {
			met--
		}
	}
	s.answers[string(key)] = met
	return met
}
