package cluster

import (
	"cmp"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/gpushare/gpushare/internal/size"
)

// driverName is also the vendor of the devices.
const driverName = "gpushare"

func newNode(id, name, status string) *Node {
	return &Node{ID: id, Name: name, Status: status, Problems: []string{}, Cards: []*Card{}, Skipped: []SkippedCard{}, Queue: []Task{}, Other: []Task{}, withdrawn: map[string]bool{}}
}

func (s *survey) addNodes() {
	for _, stub := range s.nodes {
		driver := stub.Drivers[driverName]
		groups := slices.DeleteFunc(devicesOf(stub), func(g *api.NodeDeviceResource) bool { return !isGPU(g.Vendor, g.Type) })
		if driver == nil && len(groups) == 0 {
			continue
		}
		driver = cmp.Or(driver, &api.DriverInfo{Healthy: true})
		n := newNode(stub.ID, stub.Name, statusOf(stub))
		n.Datacenter = stub.Datacenter
		switch {
		case !n.reachable():
			n.lacks(nodeIsDown)
		case !driver.Healthy:
			n.Problems = append(n.Problems, driverIsUnhealthy(driver.HealthDescription))
		}
		n.addCards(driver.Attributes)
		for _, group := range groups {
			n.addDevices(group)
		}
		s.Nodes = append(s.Nodes, n)
	}
}

func statusOf(stub *api.NodeListStub) string {
	switch {
	case stub.Status != api.NodeStatusReady:
		return stub.Status
	case stub.Drain:
		return "draining"
	case stub.SchedulingEligibility == api.NodeSchedulingIneligible:
		return api.NodeSchedulingIneligible
	}
	return stub.Status
}

func (n *Node) reachable() bool {
	return n.Status != api.NodeStatusDown && n.Status != api.NodeStatusDisconnected
}

// lacks notes, once, why the node is not shown whole.
func (n *Node) lacks(problem string) {
	if n.Partial = true; !slices.Contains(n.Problems, problem) {
		n.Problems = append(n.Problems, problem)
	}
}

// addCards reads the attributes that fingerprint.Node writes. Indexes can have gaps.
func (n *Node) addCards(attributes map[string]string) {
	for name, why := range attributes {
		if index, err := strconv.Atoi(strings.TrimSuffix(strings.TrimPrefix(name, "driver.gpushare.card."), ".skipped")); err == nil && why != "" {
			n.Skipped = append(n.Skipped, SkippedCard{index, why})
		}
	}
	slices.SortFunc(n.Skipped, func(a, b SkippedCard) int { return a.Index - b.Index })
	for name, uuid := range attributes {
		number := strings.TrimSuffix(strings.TrimPrefix(name, "unique.gpushare.card."), ".uuid")
		parent, place, _ := strings.Cut(number, ".mig.")
		index, err := strconv.Atoi(parent)
		if err != nil || uuid == "" {
			continue
		}
		attribute := func(key string) string { return attributes["driver.gpushare.card."+number+"."+key] }
		c := n.card(uuid)
		c.Index, c.Model, c.Pool = &index, attribute("model"), attribute("pool")
		if place, err := strconv.Atoi(place); err == nil {
			c.MIGDevice = &place
		}
		c.Total, c.Usable = parseMiB(attribute("memory_mib")), parseMiB(attribute("usable_mib"))
		if n.reachable() {
			c.State = cmp.Or(attribute("state"), Unknown)
		}
	}
}

func parseMiB(text string) *size.MiB {
	number, err := strconv.Atoi(text)
	if err != nil {
		return nil
	}
	return new(size.MiB(number))
}

// card adds the card if the node has not told of it.
func (n *Node) card(uuid string) *Card {
	if i := slices.IndexFunc(n.Cards, func(c *Card) bool { return c.UUID == uuid }); i >= 0 {
		return n.Cards[i]
	}
	c := &Card{UUID: uuid, State: Unknown, Holders: []Task{}, Asleep: []Task{}}
	n.Cards = append(n.Cards, c)
	return c
}

// finishNodes puts all in order, and has the view and the nodes agree on what is partial.
func (s *survey) finishNodes() {
	slices.SortFunc(s.Nodes, func(a, b *Node) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.ID, b.ID)) })
	for _, n := range s.Nodes {
		n.Partial = n.Partial || s.restricted
		s.Partial = s.Partial || n.Partial
		slices.SortFunc(n.Cards, func(a, b *Card) int {
			return cmp.Or(nilLast(a.Index, b.Index), nilLast(a.MIGDevice, b.MIGDevice), cmp.Compare(a.UUID, b.UUID))
		})
		slices.SortStableFunc(n.Queue, func(a, b Task) int { return nilLast(a.Position, b.Position) })
	}
}

func nilLast(a, b *int) int {
	last := new(math.MaxInt)
	return cmp.Compare(*cmp.Or(a, last), *cmp.Or(b, last))
}
