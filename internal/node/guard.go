package node

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/report"
	"github.com/gpushare/gpushare/internal/sandbox"
)

// The guard is a second process that waits for the driver's end, and then runs
// the same node on the same records, with no Nomad. It watches the running
// attempts, stops them and judges them, but starts none. The next driver kills
// it before it does anything itself, so two never act at once.

// guardFlush is how long a guard that has nothing left to watch draws charts.
const guardFlush = 5 * time.Second

// RunGuard is the guard's process.
func RunGuard() error {
	var (
		config Config
		host   Host
	)
	err := sandbox.AwaitDriversEnd(&config, func() func() error {
		host = ThisHost(config)
		// NVML can take seconds to start, and a burst must not have that long.
		return func() error { _, err := host.Cards.Discover(); return err }
	})
	if err != nil {
		return err
	}
	err = watchWithoutDriver(context.Background(), config, host, hclog.NewNullLogger())
	ctx, cancel := context.WithTimeout(context.Background(), guardFlush)
	defer cancel()
	report.Flush(ctx)
	return err
}

// watchWithoutDriver returns when no attempt or guest is running on a card any more.
func watchWithoutDriver(ctx context.Context, config Config, host Host, log hclog.Logger) error {
	n := newNode(ctx, config, host, log)
	n.isGuard = true
	if err := n.takeOver(true); err != nil {
		return err
	}
	n.changeLedger(func(*ledger.Ledger, time.Time) { n.admitting = true }) // so that kept shares lapse
	go n.inventory.KeepLooking(ctx, func() {})
	var attempts sync.WaitGroup
	for _, t := range n.allTasks() {
		if t.Phase == running && t.wantsCard() {
			attempts.Go(t.run)
		}
	}
	attempts.Wait()
	n.awaitGuests()
	return nil
}

// adjustGuard keeps a guard for as long as a task has or wants a card. There is
// none during `gpushare release`, as its NVML would keep the card from being reset.
func (n *Node) adjustGuard() {
	if n.isGuard {
		return
	}
	n.guarding.Lock()
	defer n.guarding.Unlock()
	busy := slices.ContainsFunc(n.allTenants(), func(t *tenant) bool {
		v := t.view.Load()
		return v.wantsCard() && v.Phase != ended
	})
	wanted := busy && !n.layout.Load().Released
	var err error
	if wanted {
		err = n.host.Guard.Keep(n.config)
	} else if n.hasGuard {
		_, err = n.host.Guard.Dismiss()
	}
	n.hasGuard = wanted
	n.inventory.Note("no guard would watch the cards if the agent stopped", err)
}
