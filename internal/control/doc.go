// Package control is the root-only socket between the command line and the driver.
package control

import "github.com/gpushare/gpushare/internal/usage"

// DefaultStateDir is where the driver keeps its state and its socket.
const DefaultStateDir = "/var/lib/gpushare"

// Driver is what the socket serves. Errors are shown to the operator as they are.
type Driver interface {
	Status() Status
	Usage(usage.Query) (usage.Report, error)
	// SetRunsPerCard overrides the pool's configured value; 0 removes the override.
	SetRunsPerCard(pool string, runs int) error
	// SetDrained closes or opens a card, given by index or UUID, to new tasks.
	SetDrained(card string, drained bool) error
	// Release drains an empty card and lets go of NVML, until a card is undrained.
	Release(card string) error
	// Sleep asks a job's services, or all for "", to sleep once their requests are answered. It returns them at once.
	Sleep(job string) ([]Task, error)
	// MakeRoom returns when no loan or spare task is in the way of a reservation that the device plugin has just made.
	MakeRoom(token string)
}
