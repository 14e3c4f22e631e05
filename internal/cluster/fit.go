package cluster

import (
	"cmp"
	"path"
	"slices"

	"github.com/hashicorp/nomad/api"

	"github.com/gpushare/gpushare/internal/model"
)

// answer is ordered so that min is "and" and max is "or".
type answer int

const (
	no answer = iota
	unsure
	yes
)

func answerOf(b bool) answer {
	if b {
		return yes
	}
	return no
}

// demand is what one allocation of a group needs of a node, apart from CPU, RAM, ports and volumes.
type demand struct {
	datacenters []string
	nodePool    string
	drivers     []string
	constraints []*api.Constraint
	devices     []*api.RequestedDevice
	// nodes is how many nodes the group needs where each allocation must have its own, and else 0.
	nodes int
	// nodeID is set for a system job, which waits for one certain node.
	nodeID string
}

func demandOf(job *api.Job, group *api.TaskGroup) demand {
	d := demand{datacenters: job.Datacenters, nodePool: api.NodePoolAll, constraints: slices.Concat(job.Constraints, group.Constraints)}
	if job.NodePool != nil {
		d.nodePool = *job.NodePool
	}
	for _, t := range group.Tasks {
		d.drivers, d.constraints, d.devices = append(d.drivers, t.Driver), append(d.constraints, t.Constraints...), append(d.devices, requestsOf(t)...)
	}
	if group.Count != nil && slices.ContainsFunc(d.constraints, func(c *api.Constraint) bool {
		return c.Operand == api.ConstraintDistinctHosts && c.RTarget != "false"
	}) {
		d.nodes = *group.Count
	}
	return d
}

func countOf(request *api.RequestedDevice) int {
	return int(min(*cmp.Or(request.Count, new(uint64(1))), 1<<30))
}

// host is a node that offers devices.
type host struct {
	*api.NodeListStub
	cards []*api.NodeDeviceResource
	// full has the attributes, and is nil if they were not read.
	full *api.Node
}

// fit says whether the cards could hold the devices if they were empty. Nomad's
// scheduler cannot be asked: it reports a request that is too large as an ordinary wait.
func (d demand) fit(hosts []host) (fit, reason string) {
	var allowed []host
	var open, closed, doubtful []string
	for _, h := range hosts {
		allows := d.allows(h)
		if allows != no {
			allowed = append(allowed, h)
		}
		switch ever := min(allows, pack(d.devices, h.cards)); {
		case ever == unsure:
			doubtful = append(doubtful, h.Name)
		case ever == yes && pack(d.devices, d.openCards(h)) != no:
			open = append(open, h.Name)
		case ever == yes:
			closed = append(closed, h.Name)
		}
	}
	switch {
	case len(open) >= max(1, d.nodes):
		return FitYes, fitsOn(open)
	case len(doubtful) > 0:
		return Unknown, mayFitOn(doubtful)
	case len(open)+len(closed) >= max(1, d.nodes):
		return FitClosed, fitsOnlyOnClosed(closed)
	case len(open)+len(closed) > 0:
		return FitNever, tooFewNodes(d.nodes, len(open)+len(closed))
	case len(hosts) == 0:
		return FitNever, noDevicePlugin
	case len(allowed) == 0:
		return FitNever, d.whyNoNode(hosts)
	}
	return FitNever, d.whyNever(allowed)
}

func (d demand) allows(h host) answer {
	inDatacenter := slices.ContainsFunc(d.datacenters, func(pattern string) bool {
		matched, _ := path.Match(pattern, h.Datacenter) // a malformed pattern is a plain name
		return matched || pattern == h.Datacenter
	})
	lacksDriver := slices.ContainsFunc(d.drivers, h.lacks)
	allowed := answerOf(inDatacenter && !lacksDriver && cmp.Or(d.nodeID, h.ID) == h.ID && (d.nodePool == api.NodePoolAll || d.nodePool == h.NodePool))
	for _, c := range d.constraints {
		allowed = min(allowed, nodeMeets(h.full, c))
	}
	return allowed
}

// Nomad also lists the drivers that it looked for in vain.
func (h host) lacks(driver string) bool {
	return h.Drivers[driver] == nil || !h.Drivers[driver].Detected
}

// whyNoNode names a driver or a constraint that alone rules out every node.
func (d demand) whyNoNode(hosts []host) string {
	for _, driver := range d.drivers {
		if !slices.ContainsFunc(hosts, func(h host) bool { return !h.lacks(driver) }) {
			return noNodeHasDriver(driver)
		}
	}
	for _, c := range d.constraints {
		if !slices.ContainsFunc(hosts, func(h host) bool { return nodeMeets(h.full, c) != no }) {
			return noNodeMeets(c.LTarget + " " + c.Operand + " " + c.RTarget)
		}
	}
	return noNodeAllowed
}

// openCards are those on which Nomad would place the group now.
func (d demand) openCards(h host) []*api.NodeDeviceResource {
	if statusOf(h.NodeListStub) != api.NodeStatusReady || slices.ContainsFunc(d.drivers, func(name string) bool { return !h.Drivers[name].Healthy }) {
		return nil
	}
	var open []*api.NodeDeviceResource
	for _, group := range h.cards {
		cards := byCard(group)
		open = append(open, only(*group, func(i *api.NodeDevice) bool { return slices.ContainsFunc(cards[cardOf(i.ID)], isHealthy) }))
	}
	return open
}

func nameOf(card *api.NodeDeviceResource) string { return card.Vendor + "/" + card.Type }

func hasName(card *api.NodeDeviceResource, name string) bool {
	return name == card.Type || name == nameOf(card) || name == nameOf(card)+"/"+card.Name
}

func serves(card *api.NodeDeviceResource, request *api.RequestedDevice) answer {
	served := answerOf(hasName(card, request.Name))
	for _, c := range request.Constraints {
		served = min(served, cardMeets(card, c))
	}
	return served
}

// maxTries bounds pack, which a group with dozens of blocks could keep busy for years.
const maxTries = 10_000

// pack looks for a way to put each request whole in one group.
func pack(requests []*api.RequestedDevice, cards []*api.NodeDeviceResource) answer {
	taken, tries := make([]int, len(cards)), 0
	var put func([]*api.RequestedDevice) answer
	put = func(requests []*api.RequestedDevice) answer {
		if len(requests) == 0 {
			return yes
		}
		if tries++; tries > maxTries {
			return unsure
		}
		best, need := no, countOf(requests[0])
		for i := 0; i < len(cards) && best != yes; i++ {
			if taken[i]+need > len(cards[i].Instances) || need > mostOf(cards[i]) {
				continue
			}
			if served := serves(cards[i], requests[0]); served > best {
				taken[i] += need
				best = max(best, min(served, put(requests[1:])))
				taken[i] -= need
			}
		}
		return best
	}
	// The largest fail soonest.
	return put(slices.SortedFunc(slices.Values(requests), func(a, b *api.RequestedDevice) int { return countOf(b) - countOf(a) }))
}

// whyNever names the first request that no card of these nodes could meet alone.
func (d demand) whyNever(hosts []host) string {
	for _, request := range d.devices {
		var offered []string
		named, countsCards, largest := false, false, 0
		for _, h := range hosts {
			for _, card := range h.cards {
				offered, named = append(offered, nameOf(card)), named || hasName(card, request.Name)
				if card.Type == model.NVIDIAType {
					offered = append(offered, nameOf(card)+"/"+card.Name)
				}
				if serves(card, request) != no {
					largest, countsCards = max(largest, mostOf(card)), card.Type == model.NVIDIAType
				}
			}
		}
		switch {
		case !named:
			return noSuchDevice(request.Name, slices.Compact(slices.Sorted(slices.Values(offered))))
		case largest == 0:
			return noCardMeets(request.Name)
		case largest < countOf(request) && countsCards:
			return moreCardsThanAnyNode(request.Name, countOf(request), largest)
		case largest < countOf(request):
			return largerThanAnyCard(request.Name, countOf(request), largest)
		}
	}
	return notTogether
}
