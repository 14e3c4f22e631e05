package node

import (
	"slices"
	"strings"
	"time"

	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/reservation"
)

// A task of another driver cannot be made to wait once it runs. So loans and spare tasks make way while the device plugin reserves for it.

const (
	// reservedFor is how long a reservation keeps loans away. Nomad does not say when its task has failed to start.
	reservedFor = 2 * time.Minute
	// restartWithin covers Nomad's default delay of 15 s, and its jitter, before it restarts a task.
	restartWithin = 20 * time.Second
	// roomEvery is how soon a reservation's task starts once the loans are back.
	roomEvery = 20 * time.Millisecond
)

// MakeRoom returns when no loan or spare task is in the way of a new reservation.
func (n *Node) MakeRoom(token string) {
	n.awaitLook(lookStuckAfter)
	for makingWay := true; makingWay && n.ctx.Err() == nil; {
		n.mu.Lock()
		makingWay = n.ledger.MakingWay(token)
		if n.mu.Unlock(); makingWay {
			time.Sleep(roomEvery)
		}
	}
}

// claimReservations holds room for those of these reservations whose tasks have yet to be seen or may be restarted, and for no other. It needs n.mu.
func (n *Node) claimReservations(open []reservation.Entry) {
	before, now := n.reserved, time.Now()
	n.reserved = nil
	for _, e := range open {
		c, until := ledger.Claim{ID: e.Token, State: ledger.Reserved, Grant: grantsOf([]reservation.Entry{e})[0]}, e.Made.Add(reservedFor)
		c.Guest = n.card(e.Card).Pool.MayOverpromise()
		for _, t := range n.tenants() {
			v := t.view.Load()
			c.Guest = c.Guest && !v.has(e)
			if v.has(e) && t.driver != "" && v.Phase == ended {
				c.Attempt, until = 1, v.Meter.At.Add(restartWithin)
			} else if v.uses(e) {
				until = now
			}
		}
		if !now.Before(until) {
			continue
		}
		n.reserved, c.Request.Spare = append(n.reserved, e), model.IsSpare(e.Type)
		// No loan is recalled for a spare task that the shares leave no room for.
		if !c.Request.Spare || n.ledger.Claims(e.Card).Booked+e.Share <= n.card(e.Card).Usable {
			n.ledger.Set(c, now)
		}
	}
	for _, e := range before {
		if !slices.ContainsFunc(n.reserved, func(still reservation.Entry) bool { return still.Token == e.Token }) {
			n.ledger.End(e.Token, 0, now)
		}
	}
}

func (r *record) has(e reservation.Entry) bool { return r.Task.DeviceEnv[e.Token] != "" }

// uses is false during a pull, so that a spare task which has made way does not return only to yield again.
func (r *record) uses(e reservation.Entry) bool { return r.has(e) && r.Phase != pulling }

// Refused frees the reservations of a task that will not start.
func (n *Node) Refused(task nomadplugin.Task) {
	for name := range task.DeviceEnv {
		if strings.HasPrefix(name, fingerprint.ReservationPrefix) {
			_ = reservation.In(n.config.StateDir).Remove(name) // or it lapses
		}
	}
}

// grantsOf adds up the reservations on each card.
func grantsOf(reservations []reservation.Entry) (grants []ledger.Grant) {
	for _, r := range reservations {
		i := slices.IndexFunc(grants, func(g ledger.Grant) bool { return g.Cards[0] == r.Card })
		if i < 0 {
			i, grants = len(grants), append(grants, ledger.Grant{Cards: []string{r.Card}})
		}
		grants[i].Share += r.Share
		grants[i].Limit += r.Share
	}
	return grants
}
