package node

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/jobspec"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/statefile"
	"github.com/gpushare/gpushare/internal/testbed/statetest"
)

// stateV1 is never edited: a new format gets a folder beside it. Each field has
// a value, so the record is fuller than any real one.
const stateV1 = "testdata/state-v1"

// stateWithQueue is never edited either. Commit 07345bc wrote it, and each field that it stores has a value in some file.
const stateWithQueue = "testdata/state-v1-queue"

// nodeWithRecord has one task in state_dir, whose supervisor is gone.
func nodeWithRecord(t *testing.T, text []byte) (n *Node, key string) {
	t.Helper()
	config := Config{StateDir: t.TempDir()}
	n = newNode(t.Context(), config, ThisHost(config), hclog.NewNullLogger())
	must.NoError(t, n.restoreTasks(false))
	key = "6a5c65b83d2156676d8a"
	must.NoError(t, os.MkdirAll(filepath.Join(n.tasksDir, key), 0o700))
	must.NoError(t, os.WriteFile(filepath.Join(n.tasksDir, key, "task.json"), text, 0o600))
	return n, key
}

func TestVersion1RecordIsReadWhole(t *testing.T) {
	fixture := filepath.Join(stateV1, "task.json")
	text, err := os.ReadFile(fixture)
	must.NoError(t, err)
	n, key := nodeWithRecord(t, text)
	task := n.newTask(key)
	task.load()
	readsWhole[storedRecord](t, fixture)
	stored, err := statefile.Read[storedRecord](fixture)
	must.NoError(t, err)
	must.Eq(t, []ledger.Exclusion{stored.Exclusion}, task.Exclusions)
	must.Eq(t, stored.Verdict, task.Order.Cause)
	must.Eq(t, []any{stored.Grant.Share, jobspec.DefaultPriority}, []any{task.Grant.Limit, task.Job.Priority})
	must.Eq(t, key, keyOf(task.Task.ID))
	must.Eq(t, []phase{"pulling", "waiting", "running", "paused", "ended"}, []phase{pulling, waiting, running, rerunning, ended})
}

func TestRecordInEachPhaseIsReadWhole(t *testing.T) {
	for name, want := range map[string]phase{
		"pulling": pulling, "waiting": waiting, "running": running, "yielding": running, "raised": waiting,
		"rerunning": rerunning, "asleep": asleep, "waking": waiting, "ended": ended,
	} {
		t.Run(name, func(t *testing.T) {
			fixture := filepath.Join(stateWithQueue, "tasks", name+".json")
			text, err := os.ReadFile(fixture)
			must.NoError(t, err)
			n, key := nodeWithRecord(t, text)
			task := n.newTask(key)
			task.load()
			// A yield's id is the task's own.
			readsWhole[storedRecord](t, fixture, ".yield.ID")
			must.Eq(t, want, task.Phase)
			if name == "raised" {
				stored, err := statefile.Read[storedRecord](fixture)
				must.NoError(t, err)
				must.Greater(t, stored.Grant.Share, task.Wants)
				must.Eq(t, []size.MiB{stored.Job.Request.Max, *stored.Peak, 0}, []size.MiB{task.Wants, task.Needs, task.Job.Request.Memory})
			}
		})
	}
}

func readsWhole[T any](t *testing.T, fixture string, redundant ...string) {
	t.Helper()
	read, err := statefile.Read[T](fixture)
	must.NoError(t, err)
	statetest.KeptWhole(t, fixture, read, redundant...)
}

func TestQueueFileIsWholeAfterTheLedgerHasHadIt(t *testing.T) {
	fixture := filepath.Join(stateWithQueue, "queue.json")
	state, err := statefile.Read[queueState](fixture)
	must.NoError(t, err)
	l := ledger.New(0)
	for _, k := range state.Kept {
		l.Set(k.claim(), k.Ticket.Ended)
	}
	state.Kept = nil
	for _, c := range l.Kept() {
		state.Kept = append(state.Kept, storedKeepOf(c))
	}
	// A ticket's name is its task's allocation and name.
	statetest.KeptWhole(t, fixture, state, ".ticket.Name")
}

func TestGuestsRecordIsWrittenAsItWasRead(t *testing.T) {
	fixture := filepath.Join(stateWithQueue, "guest.json")
	r, err := statefile.Read[guestRecord](fixture)
	must.NoError(t, err)
	var written any
	n := &Node{config: Config{StateDir: t.TempDir()}, host: Host{WriteFile: func(_ string, value any) error { written = value; return nil }}}
	n.newGuest(r).write()
	statetest.KeptWhole(t, fixture, written)
}

// Records hold these as numbers. The number of a constant that is deleted must stay unused.
func TestStoredNumbersKeepTheirMeaning(t *testing.T) {
	for stored, obstacle := range map[int]ledger.Obstacle{
		0: ledger.Closed, 1: ledger.Foreign, 2: ledger.Excluded, 3: ledger.Behind, 4: ledger.Settling, 5: ledger.Full,
		6: ledger.BehindWaiters, 7: ledger.OwnerLimit, 8: ledger.Yielders, 9: ledger.KeptShare, 10: ledger.Sleepers,
	} {
		must.Eq(t, ledger.Obstacle(stored), obstacle)
	}
	for stored, cause := range map[int]ledger.Cause{0: ledger.Idle, 1: ledger.Loan, 2: ledger.Priority, 3: ledger.Turn} {
		must.Eq(t, ledger.Cause(stored), cause)
	}
	for stored, kind := range map[int]enforcer.NoticeKind{
		0: enforcer.Near, 1: enforcer.Exceeded, 3: enforcer.Unreadable, 4: enforcer.Faulty, 5: enforcer.Recalled,
	} {
		must.Eq(t, enforcer.NoticeKind(stored), kind)
	}
}

func TestRecordOfALaterFormatIsRefusedAndLeftAlone(t *testing.T) {
	const later = `{"version": 1000, "phase": {"name": "running"}}`
	n, key := nodeWithRecord(t, []byte(later))
	must.NoError(t, n.restoreTasks(false))
	must.MapEmpty(t, n.tasks)
	must.ErrorContains(t, n.unfit, "a newer gpushare started tasks")
	must.FileContains(t, filepath.Join(n.tasksDir, key, "task.json"), later)
}
