package ledger

import (
	"time"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// Request is what a job asks for. With neither Memory nor Fraction, it asks
// for the pool's default share as that stands when the task is admitted.
type Request struct {
	Pool     string   `json:"pool"`
	Count    int      `json:"count"`
	Memory   size.MiB `json:"memory_mib"`
	Fraction float64  `json:"fraction"`
	// Max is how much it may use by borrowing, up to a whole card. It is 0 for a task that does not borrow.
	Max size.MiB `json:"max_mib,omitempty"`
	// Cards are the ones that Nomad's scheduler picked. They replace Pool.
	Cards []string `json:"cards"`
	// StandIns are used where Cards are fewer than Count.
	StandIns []string `json:"spares,omitempty"`
	// Pinned are the cards of an attempt that parks. They replace all of the above.
	Pinned []string `json:"pinned,omitempty"`
	// Spare is true of a task that has spare devices.
	Spare bool `json:"spare_devices,omitempty"`
	// MinCard rules out cards with less usable memory than this.
	MinCard size.MiB `json:"min_card_mib,omitempty"`
	// RAM is what Nomad has promised the task. A card with unified memory must hold that too.
	RAM size.MiB `json:"ram_mib,omitempty"`
}

// Grant is a booking, the same on each of some cards.
type Grant struct {
	Cards []string `json:"cards"`
	// Share is guaranteed: it is booked, and nobody else may have it.
	Share size.MiB `json:"share_mib"`
	// Limit is the most that the task may use. It is never below Share.
	Limit size.MiB `json:"limit_mib"`
	// Fraction is 0 for a size in bytes.
	Fraction float64 `json:"fraction"`
	// Whole is true when no other task can be on these cards.
	Whole bool `json:"whole"`
}

// State is what a claim is for.
type State int

// The states.
const (
	Waiting State = iota
	// Rerunning is a victim, which waits for the booking that it had.
	Rerunning
	Running
	Asleep
	// Pulling claims only a share that is kept for it.
	Pulling
	// Kept and KeptAsleep are what a task had that has ended, held for its successor: the same job's same task.
	Kept
	KeptAsleep
	// Reserved is a device that Nomad has given to a task which has yet to be seen, or after an Attempt to be seen again.
	Reserved
)

// Lifespan is what is known of a task's end.
type Lifespan int

// The lifespans.
const (
	// Unknown is for a task whose job's type cannot be read, and Unasked for one that nobody has tried yet.
	Unknown Lifespan = iota
	Ends
	Stays
	Unasked
)

// Service is what decides whether an awake service may be asked to sleep.
type Service struct {
	// IdleSince is zero while it is busy.
	IdleSince time.Time
	// TurnEnds is when a busy one must make way for another.
	TurnEnds time.Time
	// Due is true once it has been idle for long enough. It makes news of that moment, which a still card would bring up to a second late.
	Due bool
	// Unasked is true in a first start that no request waits for. Its turn ends only for a wake.
	Unasked bool
}

// Exclusion keeps an offender that Nomad restarts away from its victim.
type Exclusion struct {
	// Name is the offender's model.Task.Lineage.
	Name  string    `json:"lineage"`
	Until time.Time `json:"until"`
}

// Claim is all that the ledger knows of one tenant.
type Claim struct {
	ID   string
	Task model.Task
	// Role is the same for a task and for its replacement in a later allocation.
	Role    string
	Owner   Owner
	Arrived time.Time
	Request Request

	Priority int
	// Preemptible tasks yield to a higher priority. Sleeps is true for a service that gives its share up when idle.
	Preemptible, Sleeps bool
	Lifespan            Lifespan
	// Guest is true of a task of another driver, and of a reservation that may be for one whose room another device could take.
	Guest bool

	State   State
	Attempt int
	// Since is when the state began or, in a pull, when data last came. Until ends a kept share.
	Since, Until time.Time
	// Grant is its booking, or else the last that it had.
	Grant Grant

	// The ledger chooses the share if Auto or Wants is set. Wants has a margin over Needs, which is what the task was seen to use.
	Auto         bool
	Wants, Needs size.MiB
	// Refused is true if it failed for want of Needs. Until StarvedUntil, it is being refused memory again and again.
	Refused      bool
	StarvedUntil time.Time

	// Wakes is true for a service that a request waits for.
	Wakes    bool
	Service  Service
	Yielding bool
	// MadeWayFor is the task to which it last yielded, until its next attempt.
	MadeWayFor model.Task
	Exclusions []Exclusion
}

// Verb is what an order says.
type Verb int

// The verbs. The zero Order says nothing.
const (
	Start Verb = iota + 1
	Yield
	// BreakDeadlock and CannotFit end a wait that nothing else would.
	BreakDeadlock
	CannotFit
)

// Order is the ledger's one decision about a claim. It stands until the claim's state or attempt changes.
type Order struct {
	Verb Verb
	// Grant is for Start. Cut is true if its share is less than the task Wants.
	Grant Grant
	Cut   bool
	// Cause and For are for Yield. For is zero if no task is known.
	Cause Cause
	For   model.Task
	// Most is for CannotFit: what the task could have beside these tenants.
	Most   size.MiB
	Beside []Hold
}
