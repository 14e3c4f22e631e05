// Package statetest checks this version against the fixtures of earlier formats.
package statetest

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/statefile"
)

// zeroValues are Go's, as decoded from JSON.
var zeroValues = []any{nil, false, 0.0, "", "0001-01-01T00:00:00Z"}

// KeptWhole requires that what was read from the fixture would be written with
// every one of its values, under the same names. More fields are fine, and so is
// leaving out a field that had no value, or one whose path has one of the redundant endings.
func KeptWhole(t *testing.T, fixture string, read any, redundant ...string) {
	t.Helper()
	want, err := statefile.Read[any](fixture)
	must.NoError(t, err)
	text, err := json.Marshal(read)
	must.NoError(t, err)
	var got any
	must.NoError(t, json.Unmarshal(text, &got))
	kept := leaves("", got, map[string]any{})
	for path, value := range leaves("", want, map[string]any{}) {
		if kept[path] == nil && slices.Contains(zeroValues, value) ||
			slices.ContainsFunc(redundant, func(ending string) bool { return strings.HasSuffix(path, ending) }) {
			continue
		}
		must.MapContainsKey(t, kept, path, must.Sprintf("%s has %s", fixture, path))
		must.Eq(t, value, kept[path], must.Sprintf("%s has %s", fixture, path))
	}
}

func leaves(path string, value any, found map[string]any) map[string]any {
	switch value := value.(type) {
	case map[string]any:
		for key, member := range value {
			leaves(path+"."+key, member, found)
		}
	case []any:
		for i, item := range value {
			leaves(fmt.Sprintf("%s[%d]", path, i), item, found)
		}
	default:
		found[path] = value
	}
	return found
}
