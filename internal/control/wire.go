package control

import (
	"time"

	"github.com/gpushare/gpushare/internal/usage"
)

const (
	socketName = "control.sock"
	// timeout bounds one exchange, so that neither side waits for ever on the other.
	timeout = 10 * time.Second
	// longTimeout allows for NVML's shutdown with calls in flight, for reading all usage from a slow disk, and for borrowers to yield.
	longTimeout = 2 * time.Minute

	opStatus         = "status"
	opSetRunsPerCard = "set_runs_per_card"
	opSetDrained     = "set_drained"
	opRelease        = "release"
	opUsage          = "usage"
	opMakeRoom       = "make_room"
	opSleep          = "sleep"
	// opUsageByDate has its own name because an earlier driver would ignore the dates.
	opUsageByDate = "usage -from -to"
)

// A connection carries one request and one response, as JSON.
type request struct {
	Op      string `json:"op"`
	Pool    string `json:"pool,omitempty"`
	Runs    int    `json:"runs,omitempty"`
	Card    string `json:"card,omitempty"`
	Drained bool   `json:"drained,omitempty"`
	Token   string `json:"token,omitempty"`
	Job     string `json:"job,omitempty"`

	Usage usage.Query `json:"usage,omitzero"`
}

func (r request) deadline() time.Time {
	if r.Op == opRelease || r.Op == opUsage || r.Op == opUsageByDate || r.Op == opMakeRoom {
		return time.Now().Add(longTimeout)
	}
	return time.Now().Add(timeout)
}

type response struct {
	Error  string       `json:"error,omitempty"`
	Status Status       `json:"status,omitzero"`
	Usage  usage.Report `json:"usage,omitzero"`
	Tasks  []Task       `json:"tasks,omitempty"`
}
