package jobspec

import (
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/nomadplugin"
)

func readGPU(t *testing.T, keys string) (Job, error) {
	t.Helper()
	return typed[Block](t, `{"command": "true", "gpu": {`+keys+`}}`).read(nomadplugin.Task{}, nil)
}

func TestComputeIsReadAsPeopleTypeIt(t *testing.T) {
	for text, want := range map[string]*float64{
		"25%": new(0.25), " 25 % ": new(0.25), "0.25": new(0.25), "1/4": new(0.25), "1%": new(0.01), "idle": new(0.0), " Idle": new(0.0), "100%": nil, "": nil,
	} {
		j, err := readGPU(t, `"compute": "`+text+`"`)
		must.NoError(t, err)
		must.Eq(t, want, j.Compute, must.Sprint(text))
	}
}

func TestComputeMistakesNameTheFix(t *testing.T) {
	for keys, want := range map[string]string{
		`"compute": "25"`:                     `write "25%"`,
		`"compute": "1"`:                      `write "1%"`,
		`"compute": "0%"`:                     `or "idle"`,
		`"compute": "150%"`:                   `from "1%" to "100%"`,
		`"compute": "low"`:                    `or "idle"`,
		`"compute": "idle", "limiter": false`: "needs the limiter",
		`"compute": "50%", "count": "0"`:      "for a task with a card",
	} {
		_, err := readGPU(t, keys)
		must.ErrorContains(t, err, want)
	}
}
