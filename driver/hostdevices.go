package driver

import (
	"cmp"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/jobspec"
	"github.com/gpushare/gpushare/internal/launch"
)

// readHostDevices accepts a pattern that matches nothing, as a device may come after the agent has started.
func (b agentBlock) readHostDevices(r *jobspec.Reader) []string {
	machine := launch.Machine{DevRoot: cmp.Or(b.DevRoot, control.DefaultDevRoot)}
	for _, pattern := range b.HostDevices {
		if _, err := machine.MatchHostDevices(pattern); err != nil {
			r.Failf("%v", err)
		}
	}
	return b.HostDevices
}
