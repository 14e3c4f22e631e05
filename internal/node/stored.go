package node

import (
	"cmp"
	"time"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/jobspec"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
)

// This file holds what is stored in another shape than it is used in.

// storedRecord is a record as any release has written it.
type storedRecord struct {
	record
	// The first release wrote one exclusion, and an exit message in place of an order.
	Exclusion ledger.Exclusion `json:"bar"`
	Verdict   string           `json:"verdict"`
}

// current converts it, once, as it is loaded.
func (s storedRecord) current() record {
	r := s.record
	r.Grant.Limit, r.Job.Priority = max(r.Grant.Limit, r.Grant.Share), cmp.Or(r.Job.Priority, jobspec.DefaultPriority)
	if s.Exclusion.Name != "" {
		r.Exclusions = append(r.Exclusions, s.Exclusion)
	}
	if s.Verdict != "" && r.Order == nil {
		r.Order = &enforcer.Notice{Kind: enforcer.Exceeded, Stopped: true, Cause: s.Verdict}
	}
	// A learned or raised size was written over the job's own.
	if request := &r.Job.Request; r.Wants == 0 && r.Attempt > 0 && (r.Raised || r.Job.Auto) {
		if r.Wants = max(request.Memory, r.Grant.Share); request.Fraction == 1 {
			r.Wants = request.Max
		}
		if request.Memory, request.Fraction, request.MinCard = 0, 0, 0; r.Raised && r.Peak != nil {
			r.Needs = *r.Peak
		}
	}
	return r
}

// queueState is queue.json: the owners' recent use, and the shares that are kept.
type queueState struct {
	Version int          `json:"version"`
	Uses    []ledger.Use `json:"uses"`
	Kept    []storedKeep `json:"kept"`
}

type storedKeep struct {
	Ticket keptTicket   `json:"ticket"`
	Grant  ledger.Grant `json:"grant"`
	Until  time.Time    `json:"until"`
	// Asleep is true if only a sleeping service's right to wake is kept.
	Asleep bool `json:"asleep"`
}

type keptTicket struct {
	ID          string         `json:"ID"`
	Task        model.Task     `json:"Task"`
	Role        string         `json:"Role"`
	Owner       ledger.Owner   `json:"Owner"`
	Ended       time.Time      `json:"Arrived"`
	Request     ledger.Request `json:"Request"`
	Priority    int            `json:"Priority"`
	Preemptible bool           `json:"Preemptible"`
	Sleeps      bool           `json:"Sleeps"`
	Ends        bool           `json:"Ends"`
}

func storedKeepOf(c ledger.Claim) storedKeep {
	ticket := keptTicket{c.ID, c.Task, c.Role, c.Owner, c.Since, c.Request, c.Priority, c.Preemptible, c.Sleeps, c.Lifespan == ledger.Ends}
	return storedKeep{ticket, c.Grant, c.Until, c.State == ledger.KeptAsleep}
}

func (k storedKeep) claim() ledger.Claim {
	t := k.Ticket
	c := ledger.Claim{
		ID: t.ID, Task: t.Task, Role: t.Role, Owner: t.Owner, Request: t.Request, Priority: t.Priority, Preemptible: t.Preemptible, Sleeps: t.Sleeps,
		State: ledger.Kept, Since: t.Ended, Until: k.Until, Grant: k.Grant,
	}
	if k.Asleep {
		c.State = ledger.KeptAsleep
	}
	if t.Ends {
		c.Lifespan = ledger.Ends
	}
	return c
}
