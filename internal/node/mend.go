package node

import (
	"fmt"

	"github.com/gpushare/gpushare/internal/jobspec"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// A mend is the lines to paste into a job that needed more memory. It is an event of
// its own, since Nomad shows the quotes in an exit message with backslashes before them.

// ceiling is the most that a task could have on each of its cards.
type ceiling struct {
	pool model.Pool
	most size.MiB
	// wholeCard is false where max_per_owner sets it.
	wholeCard bool
}

// ceilingOn leaves out what a desktop has taken, as a size in bytes would wait for that for ever.
func (n *Node) ceilingOn(uuids []string) ceiling {
	cards := n.cards(uuids)
	c := ceiling{pool: cards[0].Pool, most: jobspec.AnyCard, wholeCard: true}
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, card := range cards {
		c.most = min(c.most, card.Usable-max(0, n.readings[card.UUID].Pressure.Steady-n.config.Reserved))
	}
	if each := c.pool.MaxPerOwner / size.MiB(len(cards)); each > 0 && each < c.most {
		c.most, c.wholeCard = each, false
	}
	return c
}

func (t *Task) mend(needed size.MiB) string {
	if t.Grant.Whole {
		return ""
	}
	return t.node.ceilingOn(t.Grant.Cards).mend(t.Job, t.Grant.Limit, needed)
}

// mend is empty if there is no more to give. needed is only the least: the task may still have been growing.
func (c ceiling) mend(j Job, limit, needed size.MiB) string {
	if needed > c.most || limit >= c.most {
		return ""
	}
	// A task that cannot borrow the rest gets at least double, which bounds the number of tries.
	roomy, doubled := c.upTo(needed+needed/4), c.upTo(max(needed+needed/4, 2*limit))
	switch {
	case j.BooksMax && (doubled < c.most || !c.wholeCard):
		return moreMemoryMax(typed(doubled))
	case j.BooksMax:
		return askForWholeCard
	case j.Request.Max > 0:
		return moreMemoryMax(typed(c.most))
	case len(j.Devices) > 0:
		return c.mendForDevices(j, j.Devices[0].Count, limit, needed)
	case j.Sleep == nil && !c.pool.NoLending && roomy < c.most:
		return moreMemory(typed(roomy)) + orBorrow(typed(c.most))
	case doubled == c.most && c.wholeCard:
		return askForWholeCard
	}
	return moreMemory(typed(doubled))
}

// mendForDevices is for a task that has this many, which make up its share.
func (c ceiling) mendForDevices(j Job, devices int, share, needed size.MiB) string {
	each := share / size.MiB(devices)
	more := min((max(needed+needed/4, 2*share)+each-1)/each, c.most/each)
	if j.ByModel() || more*each < needed || int(more) <= devices {
		return ""
	}
	return moreDevices(int(more))
}

// upTo rounds up to whole GiB, as far as there is room.
func (c ceiling) upTo(wanted size.MiB) size.MiB {
	return min(c.most, wanted.RoundUp(size.GiB))
}

// typed is a size as a job has it.
func typed(amount size.MiB) string {
	if amount%size.GiB == 0 {
		return fmt.Sprintf("%dGiB", amount/size.GiB)
	}
	return fmt.Sprintf("%dMiB", amount)
}
