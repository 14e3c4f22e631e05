package node

import (
	"maps"
	"path/filepath"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/statefile"
)

// This file holds what the queue knows beyond the tasks' own records.

const (
	// saveQueueAtMost spares the disk on a node whose tasks are short.
	saveQueueAtMost = 250 * time.Millisecond
	// askTypesAfter is half the time after which a waiter would take a card's holders for services.
	askTypesAfter = 30 * time.Second
)

// queueState is the owners' recent use, and the shares that are kept.
type queueState struct {
	Version int           `json:"version"`
	Uses    []ledger.Use  `json:"uses"`
	Kept    []ledger.Kept `json:"kept"`
}

func (n *Node) queuePath() string { return filepath.Join(n.config.StateDir, "queue.json") }

// restoreQueue comes after the tasks are back in the ledger, and before anyone is admitted.
func (n *Node) restoreQueue() {
	saved, _ := statefile.Read[queueState](n.queuePath()) // without it, all owners start level
	n.ledger.RestoreUses(saved.Uses)
	tasks := n.allTasks()
	for _, k := range saved.Kept {
		// The file may be from just before the heir got its share.
		if !slices.ContainsFunc(tasks, func(t *Task) bool {
			return t.role() == k.Ticket.Role && t.Attempt > 0 && t.Started.After(k.Ticket.Arrived)
		}) {
			n.ledger.RestoreKept(k, time.Now())
		}
	}
	for _, t := range tasks {
		if t.Phase == pulling && t.wantsCard() {
			n.ledger.Expect(t.ticket())
		}
		if t.MadeWayFor.Alloc != "" {
			n.ledger.Promise(t.MadeWayFor)
		}
	}
}

// keepQueueSaved writes when a share has come or gone. The use of running tasks since then can be worked out.
func (n *Node) keepQueueSaved() {
	for {
		select {
		case <-n.queueChanged:
		case <-n.ctx.Done():
			return
		}
		n.mu.Lock()
		state := queueState{formatVersion, n.ledger.Uses(time.Now()), n.ledger.AllKept()}
		n.mu.Unlock()
		_ = n.host.WriteFile(n.queuePath(), state) // the next change tries again
		time.Sleep(saveQueueAtMost)
	}
}

// findBatches tells the ledger which holders will end, once that matters to a waiter.
func (n *Node) findBatches() {
	// asked has the attempt of each holder whose type is known.
	asked := map[string]int{}
	_ = nomadplugin.Every(n.ctx, deadlockEvery, func() error {
		var (
			waited   bool
			allocDir string
			holders  = map[string][]string{}
		)
		tasks := n.allTasks()
		maps.DeleteFunc(asked, func(key string, _ int) bool {
			return !slices.ContainsFunc(tasks, func(t *Task) bool { return t.key == key })
		})
		for _, t := range tasks {
			v := t.view.Load()
			waited = waited || v.wantsCard() && (v.Phase == waiting || v.Phase == rerunning) && time.Since(v.Since) >= askTypesAfter
			// A card on which tasks come and go needs no answer.
			if v.Phase == running && v.wantsCard() && !v.ticket().Ends && asked[t.key] != v.Attempt && time.Since(v.Since) >= askTypesAfter && v.Task.AllocDir != "" {
				holders[v.Task.AllocID], allocDir = append(holders[v.Task.AllocID], t.key), v.Task.AllocDir
			}
		}
		if !waited || len(holders) == 0 {
			return nil
		}
		batch, err := n.host.JobTypes(allocDir, slices.Collect(maps.Keys(holders)))
		if err != nil {
			n.log.Debug("could not tell batch jobs from services", "error", err)
			return nil
		}
		n.changeLedger(func(l *ledger.Ledger, _ time.Time) {
			for alloc, keys := range holders {
				for _, key := range keys {
					if t := n.tasks[key]; t != nil {
						asked[key] = t.view.Load().Attempt
					}
					if batch[alloc] {
						l.SetEnds(key)
					}
				}
			}
		})
		return nil
	})
}
