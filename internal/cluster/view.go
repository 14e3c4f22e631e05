// Package cluster reads every node's cards, holders and waiters through Nomad's
// API. It learns only what Nomad tells the caller's token, so it has no rules of access of its own.
package cluster

import (
	"time"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/size"
)

// View is what `gpushare status -cluster -json` prints, so its JSON names are a promise. No list is nil.
type View struct {
	Time    time.Time `json:"time"`
	Address string    `json:"address"`
	// Partial is true if something may be missing. Notes and the nodes' Problems say what.
	Partial bool      `json:"partial"`
	Notes   []string  `json:"notes"`
	Nodes   []*Node   `json:"nodes"`
	Blocked []Blocked `json:"blocked"`
}

// Unknown is the state of a node, card or task, or the fit of a request, that could not be read.
const Unknown = "unknown"

// Node is a client that runs the driver, or offers nvidia/gpu.
type Node struct {
	ID         string `json:"id"`
	Name       string `json:"name"`
	Datacenter string `json:"datacenter"`
	// Status is Nomad's, but a ready node that takes no new work is "draining" or "ineligible".
	Status   string   `json:"status"`
	Problems []string `json:"problems"`
	// Partial is true if its cards may have more booked than is shown.
	Partial bool          `json:"partial"`
	Cards   []*Card       `json:"cards"`
	Skipped []SkippedCard `json:"skipped_cards"`
	Queue   []Task        `json:"queue"`
	// Other tasks are on no card that is known: they start, pull an image, or have no report.
	Other []Task `json:"other"`

	// withdrawn are the instances that are not offered now. Each counts among the devices only while a task holds it.
	withdrawn map[string]bool
}

// SkippedCard is a card that the driver has found, and does not share.
type SkippedCard struct {
	Index  int    `json:"index"`
	Reason string `json:"reason"`
}

// DeviceCount is one of the devices as which a card is offered.
type DeviceCount struct {
	Device       string `json:"device"`
	Devices      int    `json:"devices"`
	DevicesInUse int    `json:"devices_in_use"`
}

// Card has only its UUID and its tasks for a token that may not read nodes.
type Card struct {
	Index *int `json:"index"`
	// MIGDevice is set for a MIG instance, whose Index is its parent's.
	MIGDevice *int      `json:"mig_device,omitempty"`
	UUID      string    `json:"uuid"`
	Model     string    `json:"model"`
	Pool      string    `json:"pool"`
	State     string    `json:"state"`
	Problem   string    `json:"problem,omitempty"`
	Total     *size.MiB `json:"total_mib"`
	Usable    *size.MiB `json:"usable_mib"`
	// Booked is the sum of the Holders' shares.
	Booked size.MiB `json:"booked_mib"`

	DeviceCount
	// Spare is nil if the card has no spare devices.
	Spare *DeviceCount `json:"spare"`
	// Whole is nil unless nomad-device-nvidia hands the card out. Its tasks have no share.
	Whole *DeviceCount `json:"whole"`

	Holders []Task `json:"holders"`
	Asleep  []Task `json:"asleep"`
}

// Task is a task that has a share or wants one.
type Task struct {
	control.Task
	// Driver is set only for a task of another driver.
	Driver string `json:"driver,omitempty"`
	// State is its report's, or "starting" until it has one, or Unknown.
	State    control.State `json:"state"`
	Position *int          `json:"queue_position"`
	Reason   *string       `json:"reason"`
	Share    *size.MiB     `json:"share_mib"`
	Used     *size.MiB     `json:"used_mib"`
	Busy     *int          `json:"busy_percent"`
	// Parked is as in its report.
	Parked bool `json:"parked"`
	// LastEvent is the driver's, and stands in for a report that could not be read.
	LastEvent string `json:"last_event,omitempty"`
}

// Blocked is a task group that wants a GPU, and for which Nomad's scheduler has found no node.
type Blocked struct {
	Namespace string    `json:"namespace"`
	Job       string    `json:"job"`
	Group     string    `json:"group"`
	Count     int       `json:"count"`
	Since     time.Time `json:"since"`
	// Requests is empty where the group has only `gpu` blocks. It then has no Fit either.
	Requests []Request `json:"requests"`
	// Reason is what the scheduler found when the group was blocked.
	Reason    string `json:"reason"`
	Fit       string `json:"fit,omitempty"`
	FitReason string `json:"fit_reason,omitempty"`
}

// Request is a `device` block.
type Request struct {
	Device string `json:"device"`
	Count  int    `json:"count"`
}

// Whether the cards could hold a group's requests, were they empty.
const (
	FitYes = "yes"
	// FitClosed: only cards that now take no new tasks could.
	FitClosed = "closed"
	FitNever  = "never"
)
