// Package control is the root-only socket between the command line and the driver.
package control

// DefaultStateDir is where the driver keeps its state and its socket.
const DefaultStateDir = "/var/lib/gpushare"

// Driver is what the socket serves. Errors are shown to the operator as they are.
type Driver interface {
	Status() Status
	// SetRunsPerCard overrides the pool's configured value; 0 removes the override.
	SetRunsPerCard(pool string, runs int) error
	// SetDrained closes or opens a card, given by index or UUID, to new tasks.
	SetDrained(card string, drained bool) error
}
