package control

import (
	"time"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// Status is a snapshot of one node. It is what `gpushare status -json` prints,
// so its JSON names are a promise.
type Status struct {
	Version       string    `json:"version"`
	Time          time.Time `json:"time"`
	DriverVersion string    `json:"driver_version"`
	CUDAVersion   string    `json:"cuda_version"`
	HardLimit     bool      `json:"hard_limit"`
	ReportOnly    bool      `json:"report_only"`
	Reserved      size.MiB  `json:"reserved_mib"`
	// Limit is the weakest thing that holds tasks to their shares on the node's cards, beside the watchdog.
	Limit   model.Limit  `json:"limit"`
	Limiter LimiterState `json:"limiter"`
	// Notes says what is missing or was skipped, and why.
	Notes    []string  `json:"notes"`
	Setup    Setup     `json:"setup"`
	Pools    []Pool    `json:"pools"`
	Cards    []Card    `json:"cards"`
	Queue    []Waiter  `json:"queue"`
	Verdicts []Verdict `json:"verdicts"`
	// Services are the tasks with a `sleep` block.
	Services []Sleeper `json:"services"`
}

// Sleeper is a task with a `sleep` block, awake or not.
type Sleeper struct {
	Task
	State  State `json:"state"`
	Parked bool  `json:"parked"`
	Service
}

// LimiterState is what the driver knows of the limiter.
type LimiterState string

// The states. The driver tries the limiter before its first task with a card.
const (
	LimiterOff     LimiterState = "off"
	LimiterUntried LimiterState = "untried"
	LimiterWorks   LimiterState = "works"
	LimiterFailed  LimiterState = "failed"
)

// Setup is the part of the agent's config that `gpushare doctor` checks.
type Setup struct {
	model.Kinds
	HostDevices []string `json:"host_devices"`
	NVMLLibrary string   `json:"nvml_library"`
	DevRoot     string   `json:"dev_root"`
	CDISpecDirs []string `json:"cdi_spec_dirs"`
	// HostPaths are as the config has them.
	HostPaths []string `json:"host_paths"`
	// PluginDir is the folder that Nomad launched the driver from.
	PluginDir string `json:"plugin_dir"`
}

// Pool is a set of cards with one way of sharing.
type Pool struct {
	Name        string `json:"name"`
	RunsPerCard int    `json:"runs_per_card"`
	// Overridden is true while `gpushare set` replaces the configured value.
	Overridden bool   `json:"overridden"`
	Unit       string `json:"unit"`
	Placement  string `json:"placement"`
}

// Card is one card, its bookings and its last reading.
type Card struct {
	Index int `json:"index"`
	// MIGDevice is set for a MIG instance, whose Index is its parent's.
	MIGDevice *int   `json:"mig_device,omitempty"`
	UUID      string `json:"uuid"`
	Model     string `json:"model"`
	Pool      string `json:"pool"`
	Healthy   bool   `json:"healthy"`
	// Problem says why the card is unhealthy.
	Problem string `json:"problem,omitempty"`
	Drained bool   `json:"drained"`

	Total  size.MiB `json:"total_mib"`
	Usable size.MiB `json:"usable_mib"`
	Booked size.MiB `json:"booked_mib"`
	// Room is what a new task could get now.
	Room size.MiB `json:"room_mib"`

	// Readable is false while the readings below are out of date.
	Readable  bool     `json:"readable"`
	Used      size.MiB `json:"used_mib"`
	Unowned   size.MiB `json:"unowned_mib"`
	Lingering size.MiB `json:"lingering_mib"`
	// Utilization is in percent, and nil where the card does not report it.
	Utilization *int `json:"utilization_percent"`

	DeviceCount
	// Spare is nil if the card has no spare devices.
	Spare *DeviceCount `json:"spare"`

	Holders []Holder `json:"holders"`
	// Kept shares are part of Booked. The sleepers' are not.
	Kept    []Absent  `json:"kept"`
	Asleep  []Absent  `json:"asleep"`
	Foreign []Process `json:"foreign"`
}

// Label is the card's number as the operator types it.
func (c Card) Label() string { return model.Label(c.Index, c.MIGDevice) }

// Task names a Nomad task.
type Task = model.Task

// Holder is a task with a share of one card.
type Holder struct {
	Task
	// Driver is set only for a task of another driver.
	Driver string   `json:"driver,omitempty"`
	Share  size.MiB `json:"share_mib"`
	// Limit is above Share for a task that may borrow, and Loan is what it has borrowed.
	Limit    size.MiB `json:"limit_mib"`
	Loan     size.MiB `json:"loan_mib"`
	Yielding bool     `json:"yielding"`
	// Used and Peak are nil when not measured.
	Used *size.MiB `json:"used_mib"`
	Peak *size.MiB `json:"peak_mib"`
	// Busy is the percent of about the last second in which it was computing, and nil when not measured.
	Busy    *int `json:"busy_percent"`
	Attempt int  `json:"attempt"`
	// Restart counts Nomad's restarts of the task, at each of which Attempt is 1 again.
	Restart int       `json:"restart"`
	Since   time.Time `json:"since"`
}

// Absent is a task with no process, for which a card must have room: one that has ended and keeps its share, or a service that sleeps.
type Absent struct {
	Task
	Share size.MiB  `json:"share_mib"`
	Since time.Time `json:"since"`
}

// Process is a user of a card that belongs to no task.
type Process struct {
	PID  int      `json:"pid"`
	Name string   `json:"name"`
	Used size.MiB `json:"used_mib"`
}

// Waiter is a task in the queue.
type Waiter struct {
	Task
	Pool   string    `json:"pool"`
	Cards  int       `json:"cards"`
	Needs  size.MiB  `json:"needs_mib"`
	Since  time.Time `json:"since"`
	Reason string    `json:"reason"`
	// InTheWay names what keeps it out, as its owner is told.
	InTheWay string `json:"in_the_way"`
	Priority int    `json:"priority"`
	Owner    string `json:"owner"`
	// Parked is as in Now.
	Parked bool `json:"parked"`
}

// DeviceCount is one of the devices as which a card is offered.
type DeviceCount struct {
	// Device is the name that jobs ask the scheduler for, such as "gpushare/gib".
	Device  string `json:"device"`
	Devices int    `json:"devices"`
	// DevicesInUse are those that Nomad has given to tasks, which may be waiting or asleep.
	DevicesInUse int `json:"devices_in_use"`
	// ExtraDevices is the part of Devices that makes up for those of tasks that max_per_owner keeps waiting.
	ExtraDevices int `json:"extra_devices"`
}

// VerdictKind says what the driver decided about a task. Metrics use it as a label.
type VerdictKind string

// The kinds of verdict.
const (
	ShareExceeded VerdictKind = "share_exceeded"
	// Reported is ShareExceeded under `action = "report"`: the task runs on.
	Reported      VerdictKind = "reported"
	Rerun         VerdictKind = "rerun"
	OutOfMemory   VerdictKind = "out_of_memory"
	Unreadable    VerdictKind = "unreadable"
	Fault         VerdictKind = "fault"
	TimeLimit     VerdictKind = "time_limit"
	WaitedTooLong VerdictKind = "waited_too_long"
	// Yield is a task's making way for a higher priority, or its losing a loan.
	Yield VerdictKind = "yield"
	// WakeFailed is a wake whose requests were not served.
	WakeFailed VerdictKind = "wake_failed"
)

// Verdict is one decision, with the sentence that the task's owner saw.
type Verdict struct {
	Task
	Time    time.Time   `json:"time"`
	Kind    VerdictKind `json:"kind"`
	Message string      `json:"message"`
}
