// Package gpu reads NVIDIA cards through NVML and returns plain values.
//
// Every call has a deadline, and a card that hangs holds up no other card.
// All methods are safe for concurrent use.
package gpu

import (
	"errors"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

var (
	// ErrLost means that the card fell off the bus or needs a reset.
	ErrLost = errors.New("the card is lost")
	// ErrTimeout means that NVML has given neither an answer nor an error: a call outlasted its deadline, or NVML is still starting.
	ErrTimeout = errors.New("NVML did not answer")
	// ErrLibrary marks the errors that come of the library on disk, as during an
	// upgrade. The cards, and programs that are using them, are unharmed.
	ErrLibrary = errors.New("the NVML library cannot be used")
	// ErrReleased is every answer between Release and Resume.
	ErrReleased = errors.New("NVML is shut down so that a card can be reset")
	// ErrDestroyed is the ErrLost of a MIG instance that the operator has removed.
	ErrDestroyed error = marked{errors.New("the MIG instance has been destroyed"), ErrLost}

	errDivided  error = marked{errors.New("the card has been put in MIG mode"), ErrLost}
	errStarting error = marked{errors.New("NVML has not finished starting"), ErrTimeout}
	// errUnfit marks a card that is skipped for what it is, and not for failing to answer.
	errUnfit = errors.New("the card cannot be shared")
)

// marked is an error that also is its mark, without the mark's words.
type marked struct {
	error
	mark error
}

func (m marked) Unwrap() []error { return []error{m.error, m.mark} }

// Card describes a card that can be shared.
type Card = model.Hardware

// Inventory is what a node has.
type Inventory struct {
	DriverVersion string
	CUDAVersion   string         // empty if NVML does not say
	Cards         []Card         // by index, and with every compute instance until Choose
	Parents       []Card         // the cards in MIG mode, with instances or none
	Notes         []string       // sentences for the operator on what is skipped or limited
	Skipped       map[int]string // why each card that is not in Cards cannot be shared, by index
	Incomplete    bool           // a card did not answer, and may be listed next time
}

// Process is one process's memory on one card.
type Process struct {
	PID   int // in the caller's pid namespace
	Used  size.MiB
	Known bool // false, with Used zero, if NVML gave no figure or an impossible one
}
