package oomtext

import (
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// CountsFor is how long a task can outlive an out-of-memory text and still have
// failed of it. Programs log such errors and carry on.
const CountsFor = 5 * time.Minute

// Sighting is one out-of-memory text in a task's output.
type Sighting struct {
	At time.Time `json:"at"`
	// Asked is the size of the allocation that failed, or 0 if the text gave none.
	Asked size.MiB `json:"asked_mib,omitempty"`
}
