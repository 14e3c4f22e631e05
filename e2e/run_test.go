package e2e

import (
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/rig"
)

func TestFleetRun(t *testing.T) {
	m := startTeam(t, rig.NodeConfig{Cards: oneCard, DevicePlugin: true})
	got := m.member(t, "vision").gpushare("status", "-cluster")
	must.Zero(t, got.code, must.Sprint(got))
	must.StrContains(t, got.stdout, "may not read nodes")
}
