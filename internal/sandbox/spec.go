package sandbox

import (
	"fmt"
	"slices"
	"strings"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

var (
	maskedPaths = []string{
		"/proc/acpi", "/proc/asound", "/proc/interrupts", "/proc/kcore", "/proc/keys", "/proc/latency_stats",
		"/proc/sched_debug", "/proc/scsi", "/proc/timer_list", "/sys/firmware", "/sys/devices/virtual/powercap",
	}
	readOnlyPaths = []string{"/proc/bus", "/proc/driver", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"}
)

// spec describes the container, given the mounts of the task's folders.
func (a *attempt) spec(folders []specs.Mount) (*specs.Spec, error) {
	spec := &specs.Spec{
		Version: specs.Version,
		Root:    &specs.Root{Path: a.rootfs()},
		Mounts:  slices.Concat(a.kernelMounts(), folders),
		Process: &specs.Process{
			Args: a.Args, Env: a.Env, Cwd: a.WorkDir,
			User:            specs.User{UID: uint32(a.User.UID), GID: uint32(a.User.GID)},
			Capabilities:    &specs.LinuxCapabilities{},
			NoNewPrivileges: true,
			// The packaged agent runs at -1000, which would shield a RAM hog.
			OOMScoreAdj: new(0),
		},
		Hostname: a.Network.Hostname,
		Linux: &specs.Linux{
			CgroupsPath:       a.Cgroup.Path,
			Resources:         a.Limits.resources(),
			Namespaces:        a.namespaces(),
			MaskedPaths:       maskedPaths,
			ReadonlyPaths:     readOnlyPaths,
			RootfsPropagation: "rslave",
		},
	}
	for _, d := range a.Devices {
		if err := allowDevice(spec.Linux, d); err != nil {
			return nil, err
		}
	}
	return spec, a.CDI.inject(spec)
}

func (a *attempt) kernelMounts() []specs.Mount {
	mount := func(kind, target, options string) specs.Mount {
		return specs.Mount{Type: kind, Source: kind, Destination: target, Options: strings.Split(options, ",")}
	}
	return []specs.Mount{
		// hidepid keeps the reaper, which is root's, out of sight.
		mount("proc", "/proc", "nosuid,noexec,nodev,hidepid=ptraceable"),
		mount("tmpfs", "/dev", "nosuid,mode=755,size=1m"),
		mount("devpts", "/dev/pts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,max=256"),
		mount("tmpfs", "/dev/shm", fmt.Sprintf("nosuid,nodev,mode=1777,size=%dm", a.Limits.Shm)),
		mount("mqueue", "/dev/mqueue", "nosuid,noexec,nodev"),
		mount("sysfs", "/sys", "nosuid,noexec,nodev,ro"),
	}
}

func bind(m Mount) specs.Mount {
	options := []string{"rbind", "rnosuid", "rprivate"}
	if m.Follow {
		options[2] = "rslave"
	}
	if m.ReadOnly {
		// Plain "ro" would leave submounts writable.
		options = append(options, "rro")
	}
	return specs.Mount{Type: "bind", Source: m.Source, Destination: m.Target, Options: options}
}

func (a *attempt) namespaces() []specs.LinuxNamespace {
	namespaces := []specs.LinuxNamespace{
		{Type: specs.PIDNamespace, Path: a.reaper.namespace()},
		{Type: specs.MountNamespace}, {Type: specs.IPCNamespace}, {Type: specs.UTSNamespace},
	}
	if a.Network.None {
		return append(namespaces, specs.LinuxNamespace{Type: specs.NetworkNamespace})
	}
	if a.Network.Namespace != "" {
		return append(namespaces, specs.LinuxNamespace{Type: specs.NetworkNamespace, Path: a.Network.Namespace})
	}
	return namespaces
}

func (l Limits) resources() *specs.LinuxResources {
	r := &specs.LinuxResources{
		Devices: []specs.LinuxDeviceCgroup{{Allow: false, Access: "rwm"}},
		CPU:     &specs.LinuxCPU{Shares: new(l.CPUShares), Cpus: l.Cpuset},
		Memory:  &specs.LinuxMemory{Limit: new(l.Memory.Bytes()), Reservation: new(l.MemoryLow.Bytes())},
		Pids:    &specs.LinuxPids{Limit: new(l.Processes)},
	}
	if cgroups.IsCgroup2UnifiedMode() {
		// This is RAM and swap together, so it leaves no swap.
		r.Memory.Swap = r.Memory.Limit
	} else {
		r.Memory.Swappiness = new(uint64(0))
	}
	return r
}

func allowDevice(linux *specs.Linux, d Device) error {
	var node unix.Stat_t
	if err := unix.Stat(d.Source, &node); err != nil {
		return fmt.Errorf("device node %s: %w; `gpushare doctor` on the node says how to make it", d.Source, err)
	}
	kind := map[uint32]string{unix.S_IFCHR: "c", unix.S_IFBLK: "b"}[node.Mode&unix.S_IFMT]
	if kind == "" {
		return fmt.Errorf("%s is not a device node", d.Source)
	}
	major, minor := int64(unix.Major(node.Rdev)), int64(unix.Minor(node.Rdev))
	linux.Devices = append(linux.Devices, specs.LinuxDevice{Path: d.Target, Type: kind, Major: major, Minor: minor})
	linux.Resources.Devices = append(linux.Resources.Devices,
		specs.LinuxDeviceCgroup{Allow: true, Type: kind, Major: &major, Minor: &minor, Access: d.Permissions})
	return nil
}
