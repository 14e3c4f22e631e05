// Package jobspec is a task's `config` block: its keys, its one validation, and the messages for its mistakes.
// The node and the client commands both run it, so it has no cgo and builds for macOS.
package jobspec

import (
	"time"

	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/proxy"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/usage"
)

const (
	// DefaultPriority is Nomad's too.
	DefaultPriority = 50
	MaxPriority     = 100
	// AnyCard is the Max of a task that may borrow a whole card.
	AnyCard = 1024 * size.GiB
	// AskForLess is the fix for a request that no card can meet.
	AskForLess = "ask for less, or set gpu.clamp = true to take the most there is"
)

// Job is a task's config, checked and with its defaults. It is part of the task's record.
type Job struct {
	Command     string        `json:"command"`
	Args        []string      `json:"args"`
	WorkDir     string        `json:"work_dir"`
	Image       string        `json:"image"`
	Entrypoint  []string      `json:"entrypoint"`
	Auth        Auth          `json:"auth"`
	ForcePull   bool          `json:"force_pull"`
	Load        string        `json:"load"`
	PullTimeout time.Duration `json:"pull_timeout_ns"`
	// NVIDIARuntime is true if the job, as written for Docker, expects a card.
	NVIDIARuntime bool `json:"nvidia_runtime"`

	Options model.Options `json:"options"`
	// Disk and Processes are 0 where the job leaves them to the node.
	Disk      size.MiB `json:"disk_mib"`
	Processes int      `json:"processes"`

	// Network is what the job sets over its group's. The first release wrote only NoNetwork.
	Network   model.Network `json:"network"`
	NoNetwork bool          `json:"no_network"`
	// TaskAPI and ContextAllowance are nil where the job leaves them to the node.
	TaskAPI   *bool         `json:"task_api"`
	Shm       size.MiB      `json:"shm_mib"`
	TimeLimit time.Duration `json:"time_limit_ns"`

	// Request has a Count of 0 for a task that gets no card.
	Request          ledger.Request            `json:"request"`
	Devices          []fingerprint.Reservation `json:"devices"`
	Clamp            bool                      `json:"clamp"`
	MaxWait          time.Duration             `json:"max_wait_ns"`
	Retries          int                       `json:"retries"`
	OOMPatterns      []string                  `json:"oom_patterns"`
	FrameworkCaps    bool                      `json:"framework_caps"`
	ContextAllowance *size.MiB                 `json:"context_allowance_mib"`
	// Limiter is false in the records of releases before it. Their supervisors could not give it.
	Limiter        bool          `json:"limiter,omitempty"`
	AllocationWait time.Duration `json:"allocation_wait_ns,omitempty"`
	// Compute is its part of a card's time while a neighbour is busy. It is 0 for "idle", and nil for a task that is never held back.
	Compute *float64 `json:"compute,omitempty"`
	// Owner is whose use this counts as, within the namespace. It is empty for the namespace itself.
	Owner string `json:"owner"`
	// Priority is 0 where the job leaves it to the node.
	Priority     int           `json:"priority"`
	Preemptible  bool          `json:"preemptible"`
	Park         bool          `json:"park,omitempty"`
	YieldSignal  string        `json:"yield_signal"`
	YieldTimeout time.Duration `json:"yield_timeout_ns"`
	// Keep is nil where the job leaves it to the node.
	Keep *time.Duration `json:"keep_ns"`
	// Auto is true if the share is learned. BooksMax is true if the share is what the task would have borrowed up to.
	Auto     bool          `json:"auto"`
	BooksMax bool          `json:"books_max"`
	Sleep    *proxy.Config `json:"sleep"`
	// Usage makes the task a question, which has no record.
	Usage   *usage.Query `json:"-"`
	Session Session      `json:"session,omitzero"`
}

// ByModel is true of a job with nvidia/gpu. Nomad counts those by model, and their count is a number of cards.
func (j Job) ByModel() bool { return len(j.Devices) > 0 && j.Devices[0].Type == model.NVIDIAType }

// Auth is a login to an image's registry.
type Auth struct {
	Username string `json:"username"`
	Password string `json:"password"`
}
