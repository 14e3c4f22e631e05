package client

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/gpushare/gpushare/internal/cluster"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/plural"
	"github.com/gpushare/gpushare/internal/size"
)

// This file learns what the cluster offers from the scheduler's plans, since a user's token may not read nodes.

const (
	// defaultGiB is the share of a job with no -memory, where cards are offered by the GiB.
	defaultGiB = 4
	// mostShares bounds the search for how many default shares make up -memory.
	mostShares = 64
	// mostCards is as many as large servers have. A card beyond them may serve any of a job's blocks.
	mostCards = 16
)

// constraint rules out the nodes that could never run the job. Without it, Nomad would have the job wait for ever.
type constraint struct {
	attribute, operator, value string
	// unmet is the message if it rules out every node.
	unmet string
}

func atLeast[N int | int64](attribute string, least N, unmet string, args ...any) constraint {
	return constraint{"${" + attribute + "}", ">=", fmt.Sprint(least), fmt.Sprintf(unmet, args...)}
}

func (j *Job) constraints(namespace string) []constraint {
	pool, total := "attr.driver.gpushare.pool."+j.Pool, j.memory*size.MiB(j.cards)
	all := []constraint{
		atLeast(pool+".cards", j.cards, "no node has %s in pool %q: change -count or -pool", plural.Count(j.cards, "card"), j.Pool),
		{"${" + pool + ".namespaces}", "set_contains_any", "*," + namespace, fmt.Sprintf("pool %q is closed to namespace %q: change -pool, or ask the operator", j.Pool, namespace)},
		atLeast(pool+".max_share_mib", int(j.memory), "no card has %s to share: lower -memory, which is for each card, or raise -count", j.memory),
		atLeast(pool+".max_task_mib", int(total), "%s in all is more than the pool's max_per_owner allows: lower -memory or -count", total),
		atLeast("attr.memory.totalbytes", j.ram.Bytes(), "no node has %s of RAM: lower -ram", j.ram),
		atLeast("attr.cpu.totalcompute", j.mhz, "no node has %d MHz: lower -cpu", j.mhz),
		atLeast("attr.cpu.numcores", j.cores, "no node has %d cores: lower -cpu", j.cores),
	}
	return slices.DeleteFunc(all, func(c constraint) bool { return c.value == "0" })
}

// device is what one `device` block asks for.
type device struct {
	kind  string
	count int
	// each is the least that one instance must be worth, or 0 for any.
	each size.MiB
	// apart keeps each of several blocks to cards of its own. Nomad would put equal blocks on one card.
	apart bool
}

// ownCards keeps the nth of some blocks to every nth card. Of the operators that take a number, only `version` takes a list.
func ownCards(nth, blocks int) constraint {
	var others []string
	for index := range max(mostCards, blocks) {
		if index%blocks != nth {
			others = append(others, fmt.Sprint("!= ", index))
		}
	}
	return constraint{attribute: "${device.attr.index}", operator: "version", value: strings.Join(others, ", ")}
}

// constraints have Nomad report a request that is larger than every card as ruled out, and not as a wait.
// They also rule out nomad-device-nvidia's cards, which lack these attributes.
func (d device) constraints() (all []constraint) {
	for _, limit := range model.CountLimits(d.kind) {
		all = append(all, atLeast("device.attr."+limit, d.count, ""))
	}
	if d.each > 0 {
		all = append(all, constraint{attribute: "${device.attr.instance_memory}", operator: ">=", value: fmt.Sprintf("%d MiB", int(d.each))})
	}
	return all
}

// offers lists, for each unit in which a pool may offer its cards, the requests to try in turn.
func (j *Job) offers(spare bool) [][]device {
	kind := func(unit string) string {
		return model.Card{Pool: model.Pool{Name: j.Pool, Unit: unit, RunsPerCard: 1}}.Device(spare).Type
	}
	gib := device{kind: kind(model.UnitGiB), count: cmp.Or(int(j.memory.RoundUp(size.GiB)/size.GiB), defaultGiB)}
	var shares []device
	for n := size.MiB(1); n <= mostShares; n++ {
		shares = append(shares, device{kind: kind(model.UnitShare), count: int(n), each: j.memory.RoundUp(n) / n})
	}
	// nvidia/gpu names no pool.
	if spare || j.Pool != model.DefaultPool {
		return [][]device{{gib}, shares}
	}
	return [][]device{{gib}, shares, {{kind: model.NVIDIAType, count: j.cards, each: j.memory}}}
}

// verdict is the scheduler's, and nil if it would place the job now.
type verdict = *api.AllocationMetric

// Place chooses how the job asks for its cards: with spare devices if it is preemptible, else with ordinary ones, else with a `gpu` block.
// It returns why the job would wait, if it would, and an error if no node could ever take it.
func (j *Job) Place(ctx context.Context, n *cluster.Nomad) (wait string, err error) {
	var v verdict
	j.needs = j.constraints(n.Namespace)
	if j.Preemptible && !j.auto {
		v, err = j.chooseDevice(ctx, n, true)
	}
	if err == nil && j.device.kind == "" && !j.auto {
		v, err = j.chooseDevice(ctx, n, false)
	}
	if err == nil && j.device.kind == "" {
		v, err = j.plan(ctx, n, device{})
	} else if err == nil && j.blocks() > 1 {
		v, err = j.keepApart(ctx, n, v)
	}
	if cluster.RuledOut(v) {
		return "", fmt.Errorf("Nomad cannot place this job: %s", j.whyRuledOut(ctx, n))
	}
	return whyWaiting(v), err
}

// blocks is how many `device` blocks the job has. The count of nvidia/gpu is of cards, so one block of it will do.
func (j *Job) blocks() int {
	switch j.device.kind {
	case "":
		return 0
	case model.NVIDIAType:
		return 1
	}
	return j.cards
}

// keepApart does so only if Nomad can then place the job now. A job that waits must be able to take any cards.
func (j *Job) keepApart(ctx context.Context, n *cluster.Nomad, equal verdict) (verdict, error) {
	d := j.device
	d.apart = true
	if v, err := j.plan(ctx, n, d); err != nil || v != nil {
		return equal, err
	}
	j.device = d
	return nil, nil
}

// whyWaiting is empty for a job that need not wait.
func whyWaiting(v verdict) string {
	if v == nil {
		return ""
	}
	// The nodes that are ruled out are no reason to wait.
	return cmp.Or(cluster.SchedulersReason(&api.AllocationMetric{NodesEvaluated: v.NodesEvaluated, DimensionExhausted: v.DimensionExhausted}), "no node has room")
}

// chooseDevice takes the first unit that has room now, or else the first that will have.
func (j *Job) chooseDevice(ctx context.Context, n *cluster.Nomad, spare bool) (best verdict, _ error) {
	for _, requests := range j.offers(spare) {
		d, v, err := j.firstOffered(ctx, n, requests)
		if err != nil {
			return nil, err
		}
		if d.kind != "" && (v == nil || j.device.kind == "") {
			if j.device, best = d, v; v == nil {
				break
			}
		}
	}
	return best, nil
}

// firstOffered returns the first request that some card could meet, or the zero device.
func (j *Job) firstOffered(ctx context.Context, n *cluster.Nomad, requests []device) (device, verdict, error) {
	for i, d := range requests {
		v, err := j.plan(ctx, n, d)
		if err != nil || !cluster.RuledOut(v) {
			return d, v, err
		}
		// More instances help only if some card offers the device at all.
		if i == 0 && len(requests) > 1 {
			if v, err = j.plan(ctx, n, device{kind: d.kind, count: 1}); err != nil || cluster.RuledOut(v) {
				return device{}, nil, err
			}
		}
	}
	return device{}, nil, nil
}

func (j Job) plan(ctx context.Context, n *cluster.Nomad, d device) (verdict, error) {
	j.device, j.files = d, ""
	job, err := n.Parse(ctx, j.HCL(n.Namespace))
	if err != nil {
		return nil, err
	}
	failed, err := n.Plan(ctx, job)
	return failed[taskName], err
}

// whyRuledOut plans the job with one more need each time, until no node is left. Where
// preemption is on, Nomad's own reason is only that the nodes are like one that it has ruled out.
func (j Job) whyRuledOut(ctx context.Context, n *cluster.Nomad) string {
	needs, volumes, network := j.needs, j.volumes, j.Network
	j.needs, j.volumes, j.Network = nil, nil, "host"
	unmet := func() bool {
		v, _ := j.plan(ctx, n, device{}) // the last reason is true in any case
		return cluster.RuledOut(v)
	}
	if unmet() {
		return "no node that takes new work has a healthy gpushare driver: run `gpushare doctor` on a node"
	}
	for i, need := range needs {
		if j.needs = needs[:i+1]; !unmet() {
			continue
		}
		if j.needs = needs[i : i+1]; !unmet() {
			return "of the nodes that meet its other needs, " + need.unmet
		}
		return need.unmet
	}
	if j.volumes = volumes; unmet() {
		return "no node that could run it has those host volumes, or not for writing: change -volume, or add :ro"
	}
	if j.Network = network; network == "bridge" && unmet() {
		return "no node that could run it has CNI's plugins: remove -network bridge"
	}
	return "no node meets all its needs. To see them, add -print and give the jobspec to `nomad job plan`"
}
