package nomadplugin

import (
	"context"
	"time"
)

// Driver is a Nomad task driver. Methods that take a send function stream
// until their context ends.
type Driver interface {
	Configurable
	TaskSchema() Schema
	Fingerprint(ctx context.Context, send func(Fingerprint) error) error
	Events(ctx context.Context, send func(Event) error) error

	// Start must return at once: Nomad cannot stop a task while it blocks.
	Start(Task, Config) error
	Recover(id string) error
	Wait(ctx context.Context, id string) (Exit, error)
	Stop(ctx context.Context, id, signal string, timeout time.Duration) error
	Destroy(ctx context.Context, id string, force bool) error

	Inspect(id string) (TaskStatus, error)
	Stats(ctx context.Context, id string, interval time.Duration, send func(Usage) error) error
	Signal(id, signal string) error
	Exec(ctx context.Context, id string, e Exec) (Exit, error)
}

// Health is a driver's state on a node.
type Health int32

// An unhealthy driver gets no new allocations; running ones are left alone.
const (
	Undetected Health = iota
	Unhealthy
	Healthy
)

// Fingerprint is a driver's health and node attributes. An omitted attribute
// lingers in Nomad; an empty string removes it.
type Fingerprint struct {
	Health      Health
	Description string
	Attributes  map[string]Attribute
}

// Event is a line in a task's history.
type Event struct {
	TaskID, AllocID, TaskName string
	Time                      time.Time
	Message                   string
}

// Exit is how a task ended. A Message fails the task even with code 0.
type Exit struct {
	Code      int    `json:"code"`
	Signal    int    `json:"signal"`
	OOMKilled bool   `json:"oom_killed"`
	Message   string `json:"message"`
}

// TaskStatus is a task's state. Ended is zero while it runs.
type TaskStatus struct {
	Name           string
	Started, Ended time.Time
	Exit           Exit
}

// Usage is a task's use of the CPU, in percent of one core, and of RAM, in bytes.
type Usage struct {
	User, System, MHz float64
	RSS, Cache, Total uint64
}

// Recoverable marks an error from Start as one that the job's `restart` block
// applies to. Any other fails the task for good.
func Recoverable(err error) error { return recoverable{err} }

type recoverable struct{ error }

func (r recoverable) Unwrap() error { return r.error }
