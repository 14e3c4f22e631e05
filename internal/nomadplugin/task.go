package nomadplugin

import (
	"cmp"
	"path/filepath"
	"regexp"

	"github.com/gpushare/gpushare/internal/nomadplugin/pb"
	"github.com/gpushare/gpushare/internal/size"
)

// Task is what Nomad says about a task. Drivers may store it as JSON.
type Task struct {
	// ID is new for each restart of the task.
	ID    string `json:"id"`
	Name  string `json:"name"`
	Job   string `json:"job"`
	JobID string `json:"job_id"`
	// ParentID is the periodic or parameterized job of which this one is a run.
	ParentID  string `json:"parent_id"`
	Group     string `json:"group"`
	Namespace string `json:"namespace"`
	AllocID   string `json:"alloc_id"`
	AllocDir  string `json:"alloc_dir"`
	Stdout    string `json:"stdout"`
	Stderr    string `json:"stderr"`
	User      string `json:"user"`

	Env map[string]string `json:"env"`
	// DeviceEnv comes from device plugins alone. A job can forge the same keys in Env.
	DeviceEnv map[string]string `json:"device_env"`

	CPUShares int64    `json:"cpu_shares"`
	Cpuset    string   `json:"cpuset"`
	Memory    size.MiB `json:"memory_mib"`
	// MemoryMax is 0 when unset and -1 for no limit.
	MemoryMax  size.MiB `json:"memory_max_mib"`
	CgroupPath string   `json:"cgroup_path"`

	Mounts  []Mount  `json:"mounts"`
	Devices []Device `json:"devices"`
	Network Network  `json:"network"`
	Ports   []Port   `json:"ports"`
}

// Dir is the task's own folder in the allocation.
func (t Task) Dir() string { return filepath.Join(t.AllocDir, t.Name) }

// Mount is a volume_mount, or a folder that a device plugin asks for.
type Mount struct {
	TaskPath string `json:"task_path"`
	HostPath string `json:"host_path"`
	ReadOnly bool   `json:"read_only"`
	// Propagation is "private", "host-to-task" or "bidirectional".
	Propagation string `json:"propagation"`
}

// Device is a device node that a device plugin reserved for the task.
type Device struct {
	TaskPath    string `json:"task_path"`
	HostPath    string `json:"host_path"`
	Permissions string `json:"permissions"`
}

// Port is one of the group's. To is 0 or less where the job names none.
type Port struct {
	Label  string `json:"label"`
	HostIP string `json:"host_ip"`
	Value  int    `json:"value"`
	To     int    `json:"to"`
}

// Network is the group's network.
type Network struct {
	// Namespace is a path, and empty on the host's network.
	Namespace string   `json:"namespace"`
	Hostname  string   `json:"hostname"`
	Address   string   `json:"address"`
	Servers   []string `json:"dns_servers"`
	Searches  []string `json:"dns_searches"`
	Options   []string `json:"dns_options"`
}

var childID = regexp.MustCompile(`^(.+?)/(dispatch|periodic)-`)

// parentOf goes by the ID, as Nomad leaves the protocol's field for the parent empty.
func parentOf(jobID string) string {
	if parts := childID.FindStringSubmatch(jobID); parts != nil {
		return parts[1]
	}
	return ""
}

func taskFromWire(t *pb.Task) Task {
	allocated, linux := t.GetResources().GetAllocated(), t.GetResources().GetLinux()
	task := Task{
		ID: t.GetId(), Name: t.GetName(), Job: t.GetJobName(), JobID: t.GetJobId(), ParentID: parentOf(t.GetJobId()), Group: t.GetGroupName(), Namespace: t.GetNamespace(),
		AllocID: t.GetAllocId(), AllocDir: t.GetAllocDir(), Stdout: t.GetStdoutPath(), Stderr: t.GetStderrPath(),
		User: t.GetUser(), Env: t.GetEnv(), DeviceEnv: t.GetDeviceEnv(),
		CPUShares:  cmp.Or(linux.GetCpuShares(), allocated.GetCpu().GetShares()),
		Cpuset:     linux.GetCpuset(),
		Memory:     size.MiB(allocated.GetMemory().GetMb()),
		MemoryMax:  size.MiB(allocated.GetMemory().GetMaxMb()),
		CgroupPath: linux.GetCgroupPath(),
		Network: Network{
			Namespace: t.GetNetwork().GetNamespacePath(),
			Hostname:  t.GetNetwork().GetHosts().GetHostname(),
			Address:   t.GetNetwork().GetHosts().GetAddress(),
			Servers:   t.GetDns().GetServers(),
			Searches:  t.GetDns().GetSearches(),
			Options:   t.GetDns().GetOptions(),
		},
	}
	for _, m := range t.GetMounts() {
		task.Mounts = append(task.Mounts, Mount{m.GetTaskPath(), m.GetHostPath(), m.GetReadOnly(), m.GetPropagation()})
	}
	for _, d := range t.GetDevices() {
		task.Devices = append(task.Devices, Device{d.GetTaskPath(), d.GetHostPath(), d.GetPermissions()})
	}
	for _, p := range t.GetResources().GetPorts() {
		task.Ports = append(task.Ports, Port{p.GetLabel(), p.GetHostIp(), int(p.GetValue()), int(p.GetTo())})
	}
	return task
}
