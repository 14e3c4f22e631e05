package driver

import "github.com/gpushare/gpushare/internal/jobspec"

func (b agentBlock) readHostDevices(r *jobspec.Reader) (patterns []string) {
	for _, typed := range b.HostDevices {
		patterns = append(patterns, absolute(r, "host_devices", typed))
	}
	return patterns
}
