package node

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// This file is what a node does differently on a card whose memory is the host's.

const (
	parkingFreesNothing = "its card's memory is the host's, so a copy in RAM would free nothing"
	// leastShare stands for a share that has no size of its own. A context takes half of it.
	leastShare = size.GiB
)

func anyUnified(cards []model.Card) bool {
	return slices.ContainsFunc(cards, func(c model.Card) bool { return c.Unified })
}

// heldRAM may be called from any goroutine. It leaves out the task's page cache, which the host counts as available.
func (t *Task) heldRAM() size.MiB {
	return min(size.FromBytes(t.cgroup().Usage().RSS), t.view.Load().Job.Request.RAM)
}

// freeInReserve is what programs find free beyond the card's own free memory, as they cannot tell the host's reserve from it.
func (n *Node) freeInReserve(c model.Card) size.MiB {
	n.mu.Lock()
	defer n.mu.Unlock()
	return c.CUDATotal() - (c.Total - c.Reserve) - n.readings[c.UUID].Absorbed
}

// checkRAM refuses a task whose share and RAM together are more than the host has, if only unified cards can serve it.
func checkRAM(r ledger.Request, cards []model.Card) (err error) {
	share := r.Memory
	if share == 0 {
		share = leastShare
	}
	for _, c := range cards {
		switch has := c.Usable + model.TasksRAM(c.Reserve); {
		case !slices.Contains(r.Cards, c.UUID) && (r.Cards != nil || c.Pool.Name != r.Pool):
		case !c.Unified || share+r.RAM <= has:
			return nil
		default:
			err = fmt.Errorf("card %d has unified memory, and the host's %s cannot hold a share of %s beside %s of RAM: lower gpu.memory or resources.memory", c.Index, has, share, r.RAM)
		}
	}
	return err
}

func hostUses(used size.MiB, card int) string {
	return fmt.Sprintf("card %d also holds the tasks' RAM, and the host's own %s", card, used)
}

var errNoFigure = errors.New("the limiter's figure stands in, and a task that goes round the limiter, or has none, is not stopped and can hang the host")
