package oomtext

import (
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// CountsFor is how long a task can outlive an out-of-memory text and still have
// failed of it. Programs log such errors and carry on.
const CountsFor = 5 * time.Minute

// Source is how an out-of-memory error became known.
type Source string

// The sources.
const (
	// Text is a line in the task's output.
	Text Source = ""
	// Refusal is the limiter's, of an allocation past the share that no loan covered.
	Refusal Source = "refusal"
	// FailedWait is an allocation within the share for which the card had no memory.
	FailedWait Source = "failed-wait"
)

// Sighting is one of a task's out-of-memory errors.
type Sighting struct {
	At time.Time `json:"at"`
	// Asked is the size of the allocation that failed, or 0 if the text gave none.
	Asked size.MiB `json:"asked_mib,omitempty"`
	// Held is the task's use then, by the limiter's count.
	Held   size.MiB `json:"held_mib,omitempty"`
	Source Source   `json:"source,omitempty"`
	// Handled is true for a text after which a process that the limiter had refused was granted memory.
	Handled bool `json:"handled,omitempty"`
}
