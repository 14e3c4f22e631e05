package node

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/ledger"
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
	statetest.KeptWhole(t, fixture, task.record)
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
			statetest.KeptWhole(t, fixture, task.record)
			must.Eq(t, want, task.Phase)
		})
	}
}

func readsWhole[T any](t *testing.T, name string) {
	t.Helper()
	fixture := filepath.Join(stateWithQueue, name)
	read, err := statefile.Read[T](fixture)
	must.NoError(t, err)
	statetest.KeptWhole(t, fixture, read)
}

func TestQueueFileIsReadWhole(t *testing.T) { readsWhole[queueState](t, "queue.json") }

func TestGuestsRecordIsReadWhole(t *testing.T) { readsWhole[guestRecord](t, "guest.json") }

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
