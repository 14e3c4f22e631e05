package node

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/testbed/statetest"
)

// stateV1 is never edited: a new format gets a folder beside it. Each field has
// a value, so the record is fuller than any real one.
const stateV1 = "testdata/state-v1"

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

func TestVersion1SettingsAreReadWhole(t *testing.T) {
	dir := t.TempDir()
	must.NoError(t, os.CopyFS(dir, os.DirFS(stateV1)))
	s, err := loadSettings(Config{StateDir: dir, Pools: []model.Pool{{Name: "class", RunsPerCard: 4}}})
	must.NoError(t, err)
	statetest.KeptWhole(t, filepath.Join(stateV1, "settings.json"), s)
}

func TestRecordOfALaterFormatIsRefusedAndLeftAlone(t *testing.T) {
	const later = `{"version": 1000, "phase": {"name": "running"}}`
	n, key := nodeWithRecord(t, []byte(later))
	must.NoError(t, n.restoreTasks(false))
	must.MapEmpty(t, n.tasks)
	must.ErrorContains(t, n.unfit, "a newer gpushare started tasks")
	must.FileContains(t, filepath.Join(n.tasksDir, key, "task.json"), later)
}
