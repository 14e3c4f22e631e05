package cluster

import (
	"slices"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/size"
)

// The verdicts "yes" and "never" are held against Nomad's own scheduler in e2e. These are the others, and the reasons.

func hostWith(name string, sizes ...int) host {
	h := host{NodeListStub: &api.NodeListStub{ID: name, Name: name, Status: "ready", Datacenter: "dc1", NodePool: "default", Drivers: map[string]*api.DriverInfo{"docker": {}}}}
	for _, n := range sizes {
		h.cards = append(h.cards, &api.NodeDeviceResource{Vendor: "gpushare", Type: "gib", Instances: slices.Repeat([]*api.NodeDevice{{Healthy: true}}, n)})
	}
	return h
}

func demandFor(counts ...uint64) demand {
	d := demand{datacenters: []string{"dc*"}, nodePool: "default"}
	for _, n := range counts {
		d.devices = append(d.devices, &api.RequestedDevice{Name: "gpushare/gib", Count: &n})
	}
	return d
}

func TestAFitSaysWhyNotAndNeverGuesses(t *testing.T) {
	drained := hostWith("drained", 80)
	drained.cards[0].Instances[0].Healthy = false // all instances are this one
	hosts := []host{hostWith("pair", 23, 14), drained}
	with := func(d demand, change func(*demand)) demand {
		change(&d)
		return d
	}
	onCard := func(c *api.Constraint) demand {
		return with(demandFor(1), func(d *demand) { d.devices[0].Constraints = []*api.Constraint{c} })
	}
	for _, c := range []struct {
		demand      demand
		fit, reason string
	}{
		{demandFor(14, 12, 11), FitYes, fitsOn([]string{"pair"})},
		{demandFor(24), FitClosed, fitsOnlyOnClosed([]string{"drained"})},
		{demandFor(81), FitNever, largerThanAnyCard("gpushare/gib", 81, 80)},
		{demandFor(60, 60), FitNever, notTogether},
		{with(demandFor(1), func(d *demand) { d.nodePool = "cpu" }), FitNever, noNodeAllowed},
		{with(demandFor(1), func(d *demand) { d.datacenters = []string{"east"} }), FitNever, noNodeAllowed},
		{with(demandFor(1), func(d *demand) { d.devices[0].Name = "gpushare/gb" }), FitNever, noSuchDevice("gpushare/gb", []string{"gpushare/gib"})},
		{onCard(api.NewConstraint("${device.attr.model}", "=", "H100")), FitNever, noCardMeets("gpushare/gib")},
		{onCard(api.NewConstraint("${device.ids}", "set_contains", "GPU-1/0")), Unknown, mayFitOn([]string{"pair", "drained"})},
		{onCard(api.NewConstraint("${device.type}", "rhymes_with", "rib")), Unknown, mayFitOn([]string{"pair", "drained"})},
		{with(demandFor(1), func(d *demand) { d.nodes = 2 }), FitClosed, fitsOnlyOnClosed([]string{"drained"})},
		{with(demandFor(24), func(d *demand) { d.nodes = 2 }), FitNever, tooFewNodes(2, 1)},
		{with(demandFor(1), func(d *demand) { d.nodeID = "drained" }), FitClosed, fitsOnlyOnClosed([]string{"drained"})},
		{with(demandFor(1), func(d *demand) { d.drivers = []string{"docker"} }), FitNever, noNodeHasDriver("docker")},
		// The nodes' attributes were not read.
		{with(demandFor(24), func(d *demand) { d.constraints = []*api.Constraint{api.NewConstraint("${meta.rack}", "=", "1")} }), Unknown, mayFitOn([]string{"drained"})},
	} {
		fit, reason := c.demand.fit(hosts)
		must.Eq(t, c.fit+": "+c.reason, fit+": "+reason)
	}
	_, reason := demandFor(1).fit(nil)
	must.Eq(t, noDevicePlugin, reason)
}

func TestAConstraintThatRulesOutEveryNodeIsNamed(t *testing.T) {
	h, d := hostWith("plain", 23), demandFor(1)
	h.full, d.constraints = &api.Node{}, []*api.Constraint{api.NewConstraint("${attr.consul.version}", "semver", ">= 1.8.0")}
	_, reason := d.fit([]host{h})
	must.StrContains(t, reason, `"${attr.consul.version} semver >= 1.8.0"`)
}

func TestACardsIndexIsJudgedAsAVersion(t *testing.T) {
	for index, want := range map[int64]answer{0: yes, 1: no, 2: yes} {
		card := &api.NodeDeviceResource{Attributes: map[string]*api.Attribute{"index": {IntVal: &index}}}
		must.Eq(t, want, cardMeets(card, api.NewConstraint("${device.attr.index}", "version", "!= 1, != 3")))
	}
}

func TestAnotherDriversTaskHasItsOwnShareOnEachCard(t *testing.T) {
	guest := found{Task: Task{Driver: "docker", Share: new(20 * size.GiB)}, devices: map[string]int{"a": 20, "b": 2}}
	must.Eq(t, []size.MiB{20480, 2048}, []size.MiB{*guest.on("a").Share, *guest.on("b").Share})
}

func TestDozensOfDeviceBlocksDoNotHangTheView(t *testing.T) {
	fit, _ := demandFor(slices.Repeat([]uint64{7}, 25)...).fit([]host{hostWith("eight", slices.Repeat([]int{23}, 8)...)})
	must.Eq(t, Unknown, fit)
}
