package driver

import (
	"crypto/sha256"
	"encoding/hex"
	"time"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/size"
)

// formatVersion is that of records and settings. Every later release must read
// this one: add fields freely, and migrate for anything else.
const formatVersion = 1

const recordName = "task.json"

// phase is where a task is in its life:
//
//	pulling -> waiting -> running -> ended
//	                       |   ^
//	                       paused
//
// Any phase can lead to ended.
type phase string

const (
	pulling phase = "pulling"
	waiting phase = "waiting"
	running phase = "running"
	// paused is a victim between two attempts.
	paused phase = "paused"
	ended  phase = "ended"
)

// record is all that a new driver needs to carry on with a task. It is kept in
// the task's folder and in its supervisor's memory. It holds secrets.
type record struct {
	Version int `json:"version"`
	// Revision tells which copy is the later.
	Revision int `json:"revision"`

	Task    nomadplugin.Task `json:"task"`
	Job     job              `json:"job"`
	User    sandbox.User     `json:"user"`
	Cgroup  sandbox.Cgroup   `json:"cgroup"`
	Started time.Time        `json:"started"`

	Phase phase `json:"phase"`
	// Since is when the phase began, and Arrived when the task first joined the queue.
	Since   time.Time `json:"since"`
	Arrived time.Time `json:"arrived"`
	ImageID string    `json:"image_id"`
	// Remarks are told along with the first grant.
	Remarks []string `json:"remarks"`
	// ToldWaiting and ToldNear keep those events to one each.
	ToldWaiting bool `json:"told_waiting"`
	ToldNear    bool `json:"told_near"`

	Attempt int          `json:"attempt"`
	Grant   ledger.Grant `json:"grant"`
	Bar     ledger.Bar   `json:"bar"`
	// Peak is over all attempts, and nil when not measured.
	Peak *size.MiB `json:"peak_mib"`
	// Verdict is the exit message of an attempt that the watchdog is killing.
	Verdict string `json:"verdict"`
	// Stopping is true once Nomad has asked for the end, and KillAt is when its patience runs out.
	Stopping bool      `json:"stopping"`
	KillAt   time.Time `json:"kill_at"`

	Exit nomadplugin.Exit `json:"exit"`
}

// keyOf names a task's folder and cgroups. Nomad's ids hold text that users chose.
func keyOf(id string) string {
	sum := sha256.Sum256([]byte(id))
	return hex.EncodeToString(sum[:10])
}

func (r *record) who() control.Task {
	return control.Task{Namespace: r.Task.Namespace, Job: r.Task.Job, Name: r.Task.Name, Alloc: r.Task.AllocID}
}

// lineage is what a task keeps when Nomad restarts it.
func lineage(t control.Task) string { return t.Alloc + "/" + t.Name }

func (r *record) wantsCard() bool { return r.Job.Request.Count > 0 }

func (r *record) ticket() ledger.Ticket {
	return ledger.Ticket{ID: keyOf(r.Task.ID), Lineage: lineage(r.who()), Arrived: r.Arrived, Request: r.Job.Request}
}
