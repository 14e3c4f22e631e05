package node

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"time"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/usage"
)

// formatVersion is that of records. Every later release must read
// this one: add fields freely, and migrate for anything else.
const formatVersion = 1

const recordName = "task.json"

// record is all that a new driver needs to carry on with a task. It is kept in
// the task's folder and in its supervisor's memory. It holds secrets.
type record struct {
	Version int `json:"version"`
	// Revision tells which copy is the later.
	Revision int `json:"revision"`

	Task    nomadplugin.Task `json:"task"`
	Job     Job              `json:"job"`
	User    sandbox.User     `json:"user"`
	Cgroup  sandbox.Cgroup   `json:"cgroup"`
	Started time.Time        `json:"started"`

	Phase phase `json:"phase"`
	// Since is when the phase began, and Arrived when the task first joined the queue.
	Since   time.Time `json:"since"`
	Arrived time.Time `json:"arrived"`
	ImageID string    `json:"image_id"`
	// Peers are the allocation's tasks that Nomad started before this one or with it.
	Peers []string `json:"peers"`
	// Unchecked is true while cards are missing that decide whether the node can meet the request.
	Unchecked bool `json:"unchecked"`
	// GaveWay is true if the task was failed to end a deadlock.
	GaveWay bool `json:"gave_way"`
	// Remarks are told along with the first grant.
	Remarks []string `json:"remarks"`
	// ToldWaiting and ToldNear keep those events to one each.
	ToldWaiting bool `json:"told_waiting"`
	ToldNear    bool `json:"told_near"`
	// Reported does the same for the verdicts of `action = "report"`.
	Reported []enforcer.NoticeKind `json:"reported"`
	// Told is what the last event about its wait said.
	Told toldWait `json:"told_wait,omitzero"`

	Attempt int          `json:"attempt"`
	Grant   ledger.Grant `json:"grant"`
	// Restart counts Nomad's restarts of the task before this start.
	Restart int `json:"restart,omitempty"`
	// HardLimit is true if the NVIDIA driver holds this attempt to its share.
	HardLimit bool `json:"hard_limit"`
	// Limiter is true if this attempt has the limiter, and LacksLimiter if it should have and cannot.
	Limiter      bool `json:"limiter,omitempty"`
	LacksLimiter bool `json:"lacks_limiter,omitempty"`
	// Exclusions are the offenders that must stay away.
	Exclusions []ledger.Exclusion `json:"exclusions"`
	// Notes are the times when neighbours took the task's memory. Blame needs them if another process takes over.
	Notes []enforcer.Note `json:"notes"`
	// Peak is over all attempts, and nil when not measured.
	Peak *size.MiB `json:"peak_mib"`
	// Order is why the watchdog is killing this attempt.
	Order *enforcer.Notice `json:"order"`
	// Yield is why this attempt has been asked to make way.
	Yield *yield `json:"yield"`
	// MadeWayFor is the waiter that the last attempt yielded to, until the next one starts.
	MadeWayFor model.Task `json:"made_way_for,omitzero"`
	// FreeAttempts counts those whose end cost none of gpu.retries.
	FreeAttempts int `json:"free"`
	// Raised is true once a borrower's share has been made larger.
	Raised bool `json:"raised"`
	// Wants, Needs and Refused are as in ledger.Claim.
	Wants   size.MiB `json:"wants_mib,omitempty"`
	Needs   size.MiB `json:"needs_mib,omitempty"`
	Refused bool     `json:"refused,omitempty"`
	// Slept is true once a service has slept. FailedAt is when a wake last failed.
	Slept    bool      `json:"slept"`
	FailedAt time.Time `json:"failed_at,omitzero"`
	// FailedWakes counts each wake once, and CountedAt is when the last did.
	FailedWakes int       `json:"failed_wakes,omitempty"`
	CountedAt   time.Time `json:"counted_at,omitzero"`
	// StartTook is how long the service last needed to get ready, once it had its share.
	StartTook time.Duration `json:"start_took_ns,omitempty"`
	// LostPorts counts the attempts in a row whose port another program took.
	LostPorts int `json:"lost_ports,omitempty"`
	// Routine has the kinds of event that are told only once.
	Routine []string `json:"routine,omitempty"`
	parking
	// RestoreFailed ends the task's parking.
	RestoreFailed bool `json:"restore_failed,omitempty"`
	// PendingEvents are the events and verdicts of the guard, which the next driver passes on.
	PendingEvents []news `json:"untold"`
	// Stopping is true once Nomad has asked for the end, and KillAt is when its patience runs out.
	Stopping bool      `json:"stopping"`
	KillAt   time.Time `json:"kill_at"`

	Exit nomadplugin.Exit `json:"exit"`

	// These are for `gpushare usage`. Yields counts the times that the task made way for another.
	Meter   usage.Meter   `json:"meter"`
	Outcome usage.Outcome `json:"outcome"`
	Yields  int           `json:"yields"`
}

// keyOf names a task's folder and cgroups. Nomad's ids hold text that users chose.
func keyOf(id string) string {
	sum := sha256.Sum256([]byte(id))
	return hex.EncodeToString(sum[:10])
}

func (r *record) who() model.Task {
	return model.Task{Namespace: r.Task.Namespace, Job: r.Task.Job, Name: r.Task.Name, Alloc: r.Task.AllocID}
}

func (r *record) wantsCard() bool { return r.Job.Request.Count > 0 }

// role is what a task keeps when Nomad replaces its allocation.
func (r *record) role() string {
	return fmt.Sprintf("%q", []string{r.Task.Namespace, cmp.Or(r.Task.JobID, r.Task.Job), r.Task.Group, r.Task.Name})
}

func (r *record) owner() string { return cmp.Or(r.Job.Owner, r.Task.Namespace) }

func (r *record) devicesOn(uuid string) (devices int) {
	for _, d := range r.Job.Devices {
		if d.Card == uuid {
			devices += d.Count
		}
	}
	return devices
}
