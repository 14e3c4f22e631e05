package jobspec

import (
	"testing"

	"github.com/shoenig/test/must"
)

func TestAUsageBlockIsChecked(t *testing.T) {
	type block = map[string]any
	const from = "2027-01-01T00:00:00Z"
	must.NoError(t, Validate(block{"usage": block{"from": from}}))
	for want, config := range map[string]block{
		`usage.from = "" must be a time`:    {"usage": block{}},
		`usage.to = "today" must be a time`: {"usage": block{"from": from, "to": "today"}},
		"usage.by":                          {"usage": block{"from": from, "by": "week"}},
		"runs nothing and has no card":      {"usage": block{"from": from}, "gpu": block{}},
	} {
		must.ErrorContains(t, Validate(config), want)
	}
}
