package jobspec

import (
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/nomadplugin"
)

func validate(config map[string]any) error {
	_, mistakes := Preview(config, nomadplugin.Task{}, nil)
	return (&Reader{mistakes}).Err()
}

func TestAUsageBlockIsChecked(t *testing.T) {
	type block = map[string]any
	const from = "2027-01-01T00:00:00Z"
	must.NoError(t, validate(block{"usage": block{"from": from}}))
	for want, config := range map[string]block{
		`usage.from = "" must be a time`:    {"usage": block{}},
		`usage.to = "today" must be a time`: {"usage": block{"from": from, "to": "today"}},
		"usage.by":                          {"usage": block{"from": from, "by": "week"}},
		"runs nothing and has no card":      {"usage": block{"from": from}, "gpu": block{}},
	} {
		must.ErrorContains(t, validate(config), want)
	}
}
