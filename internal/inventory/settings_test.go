package inventory

import (
	"os"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/testbed/statetest"
)

func TestVersion1SettingsAreReadWhole(t *testing.T) {
	const stateV1 = "../node/testdata/state-v1"
	dir := t.TempDir()
	must.NoError(t, os.CopyFS(dir, os.DirFS(stateV1)))
	s, err := loadSettings(dir, []model.Pool{{Name: "class", RunsPerCard: 4}})
	must.NoError(t, err)
	statetest.KeptWhole(t, settingsPath(stateV1), s)
}
