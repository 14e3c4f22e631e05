package driver

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/statefile/statetest"
)

// stateV1 is never edited: a new format gets a folder beside it. Each field has
// a value, so the record is fuller than any real one.
const stateV1 = "testdata/state-v1"

// nodeWithRecord has one task in state_dir, whose supervisor is gone.
func nodeWithRecord(t *testing.T, text []byte) (n *node, key string) {
	t.Helper()
	n = &node{config: agentConfig{stateDir: t.TempDir()}, log: hclog.NewNullLogger(), tasks: map[string]*task{}}
	must.NoError(t, n.restoreTasks())
	key = "6a5c65b83d2156676d8a"
	must.NoError(t, os.Mkdir(filepath.Join(n.tasksDir, key), 0o700))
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
	must.Eq(t, []phase{"pulling", "waiting", "running", "paused", "ended"}, []phase{pulling, waiting, running, paused, ended})
}

func TestVersion1SettingsAreReadWhole(t *testing.T) {
	dir := t.TempDir()
	must.NoError(t, os.CopyFS(dir, os.DirFS(stateV1)))
	s, err := loadSettings(agentConfig{stateDir: dir, pools: []fingerprint.Pool{{Name: "class", RunsPerCard: 4}}})
	must.NoError(t, err)
	statetest.KeptWhole(t, filepath.Join(stateV1, "settings.json"), s)
}

func TestRecordOfALaterFormatIsRefusedAndLeftAlone(t *testing.T) {
	const later = `{"version": 1000, "phase": {"name": "running"}}`
	n, key := nodeWithRecord(t, []byte(later))
	must.ErrorContains(t, n.restoreTasks(), "a newer gpushare started the tasks")
	must.FileContains(t, filepath.Join(n.tasksDir, key, "task.json"), later)
}
