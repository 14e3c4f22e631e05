package node

import (
	"bytes"
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/bubble"
)

// blockedLog takes nothing until unblocked is closed.
type blockedLog struct {
	unblocked chan struct{}
	text      bytes.Buffer
}

func (b *blockedLog) Write(line []byte) (int, error) {
	<-b.unblocked
	return b.text.Write(line)
}

func newBlockedLog() (*blockedLog, hclog.Logger) {
	b := &blockedLog{unblocked: make(chan struct{})}
	return b, hclog.New(&hclog.LoggerOptions{Output: b, Mutex: hclog.NoopLocker{}})
}

// losableCard is one empty card.
type losableCard struct {
	Cards
	lost atomic.Bool
}

func (*losableCard) Discover() (gpu.Inventory, error) {
	return gpu.Inventory{Cards: []gpu.Card{{UUID: "A", Total: 8 * size.GiB}}}, nil
}

func (*losableCard) RecoveryAction(string) (gpu.Action, error)   { return gpu.NoAction, nil }
func (*losableCard) WatchTotal(string, gpu.Band) <-chan struct{} { return nil }
func (*losableCard) Activity(string) (gpu.Activity, error)       { return nil, errors.ErrUnsupported }

func (c *losableCard) List(uuid string, _ bool) (gpu.Listing, error) {
	_, err := c.Used(uuid)
	return gpu.Listing{}, err
}

func (*losableCard) Faults(context.Context) <-chan gpu.Fault {
	none := make(chan gpu.Fault)
	close(none)
	return none
}

func (c *losableCard) Used(string) (size.MiB, error) {
	if c.lost.Load() {
		return 0, gpu.ErrLost
	}
	return 0, nil
}

func TestBlockedLogHoldsUpNoSampleAndNoAdmission(t *testing.T) {
	config := Config{StateDir: t.TempDir(), Pools: []model.Pool{{Name: model.DefaultPool, RunsPerCard: 1}}}
	bubble.Test(t, func(t *testing.T) {
		out, log := newBlockedLog()
		defer close(out.unblocked)
		card := &losableCard{}
		card.lost.Store(true)
		n := newNode(t.Context(), config, Host{Cards: card, Supervisor: func(string) Supervisor { return nil }}, log)
		go n.inventory.KeepLooking(t.Context(), func() {})
		time.Sleep(time.Minute)
		must.Eq(t, "the card is lost", n.card("A").Problem)

		task := n.newTask(keyOf("waiter"))
		task.Task.ID, task.Phase, task.Job.Request = "waiter", waiting, ledger.Request{Pool: model.DefaultPool, Count: 1}
		task.saved.Store(task.publish())
		n.changeLedger(func(*ledger.Ledger, time.Time) { n.tasks[task.key], n.admitting = task, true })
		task.commit()
		must.Zero(t, n.countHolders("A"))
		card.lost.Store(false)
		time.Sleep(time.Minute)
		must.Eq(t, 1, n.countHolders("A"))
	})
}

func TestBlockedLogKeepsItsLinesInOrderAndCountsTheRest(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		out, log := newBlockedLog()
		log = neverBlocking(t.Context(), log).With("task", "a")
		for i := range 1 + queuedLines + 7 {
			log.Info("line", "number", i)
			synctest.Wait()
		}
		close(out.unblocked)
		synctest.Wait()
		must.StrContains(t, out.text.String(), "lines were dropped: lines=7")
		must.StrContains(t, out.text.String(), "line: task=a number=0\n")
		must.StrHasSuffix(t, "number=4096\n", out.text.String())
	})
}
