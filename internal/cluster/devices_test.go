package cluster

import (
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"
)

func surveyOf(groups ...*api.NodeDeviceResource) *survey {
	s := &survey{}
	s.nodes = []*api.NodeListStub{{Name: "n", Status: "ready", Datacenter: "dc1", NodePool: "default", NodeResources: &api.NodeResources{Devices: groups}}}
	s.addNodes()
	return s
}

func TestANodeWithoutTheDriverIsShownOnlyForNVIDIAsCards(t *testing.T) {
	group := &api.NodeDeviceResource{Vendor: "nvidia", Type: "gpu", Name: "Tesla T4", Instances: []*api.NodeDevice{{ID: "GPU-a", Healthy: true}}}
	n := surveyOf(group).Nodes[0]
	must.SliceEmpty(t, n.Problems)
	must.Eq(t, &DeviceCount{Device: "nvidia/gpu", Devices: 1}, n.Cards[0].Whole)
	group.Vendor = "amd"
	must.SliceEmpty(t, surveyOf(group).Nodes)
}

func TestExtraDevicesCountWhileOfferedButNeverMakeACardLarger(t *testing.T) {
	s := surveyOf(&api.NodeDeviceResource{Vendor: "gpushare", Type: "gib", Name: "GPU-a", Instances: []*api.NodeDevice{
		{ID: "GPU-a/0", Healthy: true}, {ID: "GPU-a/1", Healthy: true}, {ID: "GPU-a/extra-0", Healthy: true}, {ID: "GPU-a/extra-1"},
	}})
	must.Eq(t, 3, s.Nodes[0].Cards[0].Devices)
	for count, want := range map[uint64]string{2: FitYes, 3: FitNever} {
		fit, _ := demandFor(count).fit(s.readHosts(t.Context(), nil))
		must.Eq(t, want, fit)
	}
}
