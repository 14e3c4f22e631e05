package node

import (
	"errors"
	"slices"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// errCardsMissing means that a task must wait to learn whether the node can meet its request.
var errCardsMissing = errors.New("some cards have not answered")

// fit refuses a request that this node can never meet. With clamp it cuts the
// request down instead, and says how.
func (n *Node) fit(j Job) (ledger.Request, string, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	r, layout := j.Request, n.layout.Load()
	if _, err := model.FindPool(layout.Pools, r.Pool); err != nil && r.Count > 0 && r.Cards == nil {
		return r, "", err
	}
	fitted, clamped, err := n.fitKnownCards(j)
	if err == nil && r.Count > 0 {
		err = checkRAM(fitted, layout.Cards)
	}
	if err != nil && layout.MayGrow(r.Pool) {
		return r, "", errCardsMissing
	}
	if layout.Provisional && r.Count > 0 {
		err = errCardsMissing // the cards that it fits may never come
	}
	return fitted, clamped, err
}

// checkStillFits fails or clamps a waiter that the MIG instances could hold when it came, and can no longer.
func (t *Task) checkStillFits() error {
	if !t.node.layout.Load().Remade {
		return nil
	}
	misfit := func(j Job) error {
		j.Clamp = false
		if _, _, err := t.node.fit(j); !errors.Is(err, errCardsMissing) {
			return err
		}
		return nil
	}
	j := t.Job
	if j.Auto || t.Grant.Share == 0 {
		if err := misfit(j); err == nil {
			return nil
		} else if !j.Clamp {
			return errRemade(err)
		}
		if r := &t.Job.Request; r.MinCard > 0 {
			r.Memory, r.Fraction, r.MinCard = r.MinCard, 0, 0 // it was clamped to a largest card that has gone
		}
		return t.checkRequest()
	}
	// A rerun gets no less than it had.
	if j.Request.Memory, j.Request.Fraction = t.Grant.Share, 0; misfit(j) != nil {
		return errRemade(errNoCardLikeItsLast(t.Grant.Share))
	}
	return nil
}

// fitKnownCards needs n.mu.
func (n *Node) fitKnownCards(j Job) (r ledger.Request, clamped string, err error) {
	r = j.Request
	offered := func(c model.Card) bool {
		return c.IsInstance() && (slices.Contains(r.Cards, c.UUID) || r.Cards == nil && c.Pool.Name == r.Pool)
	}
	needsInstances := r.Count > 1 && slices.ContainsFunc(n.layout.Load().Cards, offered) && len(n.ledger.Sizes(r)) < r.Count
	if needsInstances {
		if !j.Clamp || r.Cards != nil {
			return r, "", errSeveralInstances
		}
		r.Count = max(1, len(n.ledger.Sizes(r)))
	}
	if r.Cards != nil && (len(r.Cards) < r.Count || j.ByModel()) && len(n.ledger.Sizes(r)) >= len(r.Cards) {
		if r.StandIns, err = n.standInsFor(j); err != nil {
			return r, "", err
		}
	}
	sizes := n.ledger.Sizes(r)
	switch {
	case r.Count == 0:
		return r, "", nil
	case len(n.layout.Load().Cards) == 0:
		return r, "", errNoCards(n.layout.Load().Notes)
	case r.Cards != nil && len(sizes) < r.Count:
		return r, "", errDeviceGone
	case len(sizes) == 0:
		return r, "", errEmptyPool(r.Pool, n.layout.Load().Pools)
	}
	r.Count = min(r.Count, len(sizes))
	if card := sizes[r.Count-1]; j.BooksMax {
		if r.Max > r.Memory+size.MiB(r.Fraction*float64(card)) && r.Memory <= card {
			if r.Memory, r.Fraction = r.Max, 0; r.Max >= card {
				r.Memory, r.Fraction = 0, 1 // a whole card also makes way for a desktop
			}
		}
		r.Max, j.Request.Memory = 0, r.Memory
	}
	r.Memory = min(r.Memory, sizes[r.Count-1])
	pool, _ := model.FindPool(n.layout.Load().Pools, r.Pool) // a device's may be gone, and has no limit then
	if err := checkOwnersLimit(pool, r, sizes[len(sizes)-1]); err != nil {
		return r, "", err
	}
	switch {
	case r.Count == j.Request.Count && r.Memory == j.Request.Memory:
		return r, "", nil
	case !j.Clamp:
		return r, "", errTooMuch(j.Request, r)
	}
	if clamped = clampedTo(j.Request, r); needsInstances {
		clamped += " MIG instances cannot be combined."
	}
	if r.Memory < j.Request.Memory && r.Memory == sizes[0] {
		// As the whole of a largest card, it also makes way for a desktop.
		r.Memory, r.Fraction, r.MinCard = 0, 1, sizes[0]
	}
	return r, clamped, nil
}
