// Package sandbox runs a task's attempts in containers, under a supervisor
// process that outlives the driver. It decides nothing about cards.
package sandbox

import (
	"encoding/json"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// The types in this file cross the supervisor's socket. After an upgrade a new
// driver meets old supervisors, so fields may be added but never changed.

// Launch is everything that one attempt needs.
type Launch struct {
	Attempt int      `json:"attempt"`
	Args    []string `json:"args"`
	Env     []string `json:"env"`
	WorkDir string   `json:"work_dir"`
	User    User     `json:"user"`

	// Image is an unpacked image. Without one the task sees the host's programs.
	Image  string  `json:"image"`
	Mounts []Mount `json:"mounts"`
	// Hidden host paths stay out of sight, wherever a mount would show them.
	Hidden  []string `json:"hidden"`
	Devices []Device `json:"devices"`
	CDI     CDI      `json:"cdi"`
	Network Network  `json:"network"`

	Cgroup      Cgroup        `json:"cgroup"`
	Limits      Limits        `json:"limits"`
	TimeLimit   time.Duration `json:"time_limit_ns"`
	OOMPatterns []string      `json:"oom_patterns"`
}

// User is who the task runs as.
type User struct {
	Name   string `json:"name"`
	UID    int    `json:"uid"`
	GID    int    `json:"gid"`
	Groups []int  `json:"groups"`
	Home   string `json:"home"`
}

// Mount binds a host path that the operator chose.
type Mount struct {
	Source   string `json:"source"`
	Target   string `json:"target"`
	ReadOnly bool   `json:"read_only"`
	// Follow shows what the host mounts under Source later.
	Follow bool `json:"follow"`
}

// Device is a host device node that the task may open.
type Device struct {
	Source      string `json:"source"`
	Target      string `json:"target"`
	Permissions string `json:"permissions"`
}

// CDI names devices in the node's Container Device Interface specs.
type CDI struct {
	SpecDirs []string `json:"spec_dirs"`
	Devices  []string `json:"devices"`
}

// Network is the host's network, unless None or Namespace is set.
type Network struct {
	None      bool     `json:"none"`
	Namespace string   `json:"namespace"`
	Hostname  string   `json:"hostname"`
	Address   string   `json:"address"`
	Servers   []string `json:"dns_servers"`
	Searches  []string `json:"dns_searches"`
	Options   []string `json:"dns_options"`
}

// Limits bounds the task's use of the host.
type Limits struct {
	CPUShares uint64 `json:"cpu_shares"`
	Cpuset    string `json:"cpuset"`
	// Memory is the hard limit, 0 for none; MemoryLow is kept under pressure.
	Memory    size.MiB `json:"memory_mib"`
	MemoryLow size.MiB `json:"memory_low_mib"`
	Shm       size.MiB `json:"shm_mib"`
	Processes int64    `json:"processes"`
}

// Status is all that a supervisor knows.
type Status struct {
	Protocol int `json:"protocol"`
	// Memo is whatever the driver last asked it to remember.
	Memo json.RawMessage `json:"memo,omitempty"`
	// Attempt is the latest that was launched, or 0.
	Attempt int `json:"attempt"`
	// Exit is set once the attempt's cgroup is empty and its output relayed.
	Exit *Exit `json:"exit"`
}

// Exit is how an attempt, or a command run inside one, ended.
type Exit struct {
	At time.Time `json:"at"`
	// Code is 128 + Signal after a signal, as in a shell.
	Code   int `json:"code"`
	Signal int `json:"signal"`
	// StartError is why it never ran.
	StartError string `json:"start_error"`
	TimedOut   bool   `json:"timed_out"`
	// OutOfRAM is true if the kernel killed any of its processes for want of host memory.
	OutOfRAM bool `json:"out_of_ram"`
	// GPUErrorAt is when it last printed a GPU out-of-memory text.
	GPUErrorAt time.Time `json:"gpu_error_at"`
}
