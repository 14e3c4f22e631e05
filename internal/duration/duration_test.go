package duration

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"
)

func TestLengthsAreReadAsPeopleTypeThem(t *testing.T) {
	const day = 24 * time.Hour
	for text, want := range map[string]time.Duration{
		"90d": 90 * day, "90 Days": 90 * day, "1.5d": 36 * time.Hour, "2w": 14 * day, "1 day 12 hours": 36 * time.Hour,
		"10 seconds": 10 * time.Second, "1h30m": 90 * time.Minute, "10ms": 10 * time.Millisecond, "0": 0,
	} {
		got, err := Parse(text)
		must.NoError(t, err)
		must.Eq(t, want, got, must.Sprint(text))
	}
	for _, text := range []string{"", "90", "d", "-1d", "1e3d", "3 months", "999999999d", "2026-01-01"} {
		_, err := Parse(text)
		must.Error(t, err, must.Sprint(text))
	}
}
