package node

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/statefile"
	"github.com/gpushare/gpushare/internal/testbed/bubble"
)

// stalledSupervisor has started, and never gets as far as its socket.
type stalledSupervisor struct{ fakeSupervisor }

func (stalledSupervisor) timeOut() error {
	time.Sleep(time.Minute)
	return fmt.Errorf("%w: %w", sandbox.ErrNoAnswer, os.ErrDeadlineExceeded)
}

func (s stalledSupervisor) Remember(json.RawMessage) error            { return s.timeOut() }
func (s stalledSupervisor) Launch(sandbox.Launch) error               { return s.timeOut() }
func (stalledSupervisor) Watch(context.Context) <-chan sandbox.Status { return nil }

func TestATaskWhoseSupervisorNeverAnswersFailsAndFreesItsShare(t *testing.T) {
	config := simConfig
	config.StateDir = t.TempDir()
	bubble.Test(t, func(t *testing.T) {
		m := newMachine(simCards)
		m.audit, m.tasks[keyOf("a")] = newAudit(t, m), &fakeTask{}
		p := m.newProcess(context.Background())
		// Every goroutine must end with its process.
		defer time.Sleep(time.Minute)
		defer p.die()
		host := p.host()
		host.WriteFile = statefile.Write
		host.Supervisor = func(dir string) Supervisor { return stalledSupervisor{fakeSupervisor{p, dir}} }
		var log strings.Builder
		n, err := Open(p.ctx, config, host, hclog.New(&hclog.LoggerOptions{Output: &log}), nil)
		must.NoError(t, err)

		job := Job{Command: "work", Request: ledger.Request{Pool: model.DefaultPool, Count: 1, Fraction: 1}}
		must.NoError(t, n.Start(nomadplugin.Task{ID: "a", AllocID: "a", Job: "job", Name: "work"}, job))
		ctx, cancel := context.WithTimeout(p.ctx, 5*time.Minute)
		defer cancel()
		exit, err := n.Task("a").Wait(ctx)
		must.NoError(t, err)
		must.StrHasPrefix(t, "Supervisor died", exit.Message)

		time.Sleep(time.Minute) // past any time for which the share is kept
		synctest.Wait()
		must.Zero(t, n.ledger.Claims(m.cards[0].UUID).Booked)
		must.StrContains(t, log.String(), "supervisor does not answer")
	})
}
