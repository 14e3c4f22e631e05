package jobspec

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/nomadplugin"
)

// typed stands for a block as Nomad hands it over.
func typed[T any](t *testing.T, text string) (block T) {
	t.Helper()
	must.NoError(t, json.Unmarshal([]byte(text), &block))
	return block
}

func TestTimesAreReadAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"90s": 90 * time.Second, "10 min": 10 * time.Minute, "1h 30m": 90 * time.Minute, "1.5 Hours": 90 * time.Minute, "500ms": time.Second / 2,
	} {
		var r Reader
		must.Eq(t, want, r.Duration("key", text, 0))
		must.NoError(t, r.Err())
	}
}

func TestJobMistakesAreAllToldAtOnce(t *testing.T) {
	_, err := typed[Block](t, `{"network": "host", "time_limit": "30", "shm_size": "0g",
		"gpu": {"count": "1.5", "retries": "-1", "fraction": "6GiB", "oom_patterns": [""], "memory": "1GiB", "context_allowance": "1g"}}`).read(nomadplugin.Task{}, nil)
	for _, want := range []string{
		`network = "host" must be "none"`, "time_limit = 30 is not a length of time", `shm_size = "0g" is empty`, "gpu.count = 1.5 must be a whole number",
		"gpu.retries = -1", `gpu.fraction = "6GiB" is not a number`, "gpu.oom_patterns takes", `gpu.context_allowance = "1g" is part of the share`, "there is nothing to run",
	} {
		must.ErrorContains(t, err, want)
	}
}

func TestFractionsThatAreNoPartOfACardAreRefused(t *testing.T) {
	for _, text := range []string{"0", "-0.5", "1.01", "150%", "6000", "1/0", "0,25", "1e999999999", "NaN"} {
		var r Reader
		r.fraction("gpu.fraction", text)
		must.ErrorContains(t, r.Err(), text)
	}
}
