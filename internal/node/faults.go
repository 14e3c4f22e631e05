package node

import (
	"fmt"
	"maps"
	"path/filepath"
	"sync"
	"time"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/statefile"
)

// releaseFor is ample for a reset, and bounds how long the other cards go unwatched.
const releaseFor = 2 * time.Minute

// savedFaults outlast a restart of the driver, as nothing tells of an XID twice. A reboot resets the cards.
type savedFaults struct {
	BootID string               `json:"boot_id"`
	Faults map[string]gpu.Fault `json:"faults"`
}

func (n *Node) faultsPath() string { return filepath.Join(n.config.StateDir, "faults.json") }

// loadFaults closes cards, but stops no task: after a full disk the file may be out
// of date. A fault with a recovery action is read from the NVIDIA driver again.
func (n *Node) loadFaults() {
	if saved, _ := statefile.Read[savedFaults](n.faultsPath()); saved.BootID == n.bootID { // most nodes have no such file
		for _, f := range saved.Faults {
			if f.Action == gpu.NoAction {
				n.faults[f.UUID] = f
			}
		}
	}
}

func (n *Node) listenForFaults() {
	for event := range n.host.Cards.Faults(n.ctx) {
		// Any other XID that calls for an action is found at the next look at the cards.
		if gpu.CardsFault(event.XID) {
			go n.checkCard(event.UUID, event.XID)
		}
	}
}

// checkCards asks the NVIDIA driver what these cards need.
func (n *Node) checkCards(uuids []string) {
	var checks sync.WaitGroup
	for _, uuid := range uuids {
		checks.Go(func() { n.checkCard(uuid, 0) })
	}
	checks.Wait()
}

// checkCard follows the NVIDIA driver's recovery action. Where it gives none,
// an XID closes the card until the operator opens it.
func (n *Node) checkCard(uuid string, xid int) {
	action, err := n.host.Cards.RecoveryAction(uuid)
	n.changeFault(uuid, func(f *gpu.Fault) {
		if xid != 0 {
			f.XID = xid
		}
		if err != nil {
			return
		}
		if f.Action = action; action == gpu.NoAction {
			f.XID = 0
		}
	})
}

func (n *Node) changeFault(uuid string, change func(*gpu.Fault)) {
	n.changing.Lock()
	defer n.changing.Unlock()
	before := n.faults[uuid]
	after := before
	if change(&after); after == before {
		return
	}
	after.UUID = uuid
	n.mu.Lock()
	if n.faults[uuid] = after; after.String() == "" {
		delete(n.faults, uuid)
	}
	saved := savedFaults{n.bootID, maps.Clone(n.faults)}
	n.rearrange()
	n.mu.Unlock()
	n.watchdog.Fault(after)
	n.note("a card's fault will be forgotten if the agent restarts", n.host.WriteFile(n.faultsPath(), saved))
}

// Release is `gpushare release`: it drains an empty card, and shuts NVML down so that the card can be reset.
func (n *Node) Release(card string) error {
	uuid, err := n.findCard(card)
	if err != nil {
		return err
	}
	if err := n.SetDrained(card, true); err != nil {
		return err
	}
	n.releasing.Lock()
	defer n.releasing.Unlock()
	n.mu.Lock()
	holders := len(n.ledger.Holders(uuid))
	n.mu.Unlock()
	if holders > 0 {
		return fmt.Errorf("card %s is drained now, but still has %s: wait or stop them, then run this again", card, count(holders, "task"))
	}
	if err := n.host.Cards.Release(); err != nil {
		return err
	}
	n.released.Store(true)
	n.adjustGuard()
	n.log.Warn("NVML is shut down for a reset, so no card is watched", "card", uuid, "at_most", releaseFor)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.doubtCards()
	if n.resume != nil {
		n.resume.Stop()
	}
	n.resume = time.AfterFunc(releaseFor, n.endRelease)
	return nil
}

func (n *Node) endRelease() {
	n.host.Cards.Resume()
	n.released.Store(false)
	n.adjustGuard()
}

// reopen follows an undrain, by which the operator says that the card is sound again.
func (n *Node) reopen(uuid string) {
	n.releasing.Lock()
	defer n.releasing.Unlock()
	n.endRelease()
	n.changeFault(uuid, func(f *gpu.Fault) {
		if f.Action == gpu.NoAction {
			f.XID = 0
		}
	})
}
