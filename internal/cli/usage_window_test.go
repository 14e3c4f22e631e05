package cli

import (
	"strings"
	"testing"
	"time"
	_ "time/tzdata"

	"github.com/shoenig/test/must"
)

func TestDatesAreWholeDaysInLocalTime(t *testing.T) {
	for _, c := range []struct{ zone, text, start, end string }{
		{"Europe/Berlin", "2026-01-31", "2026-01-30T23:00:00Z", "2026-01-31T23:00:00Z"},
		{"Europe/Berlin", "2026-03-29", "2026-03-28T23:00:00Z", "2026-03-29T22:00:00Z"},
		{"Europe/Berlin", "2026-02", "2026-01-31T23:00:00Z", "2026-02-28T23:00:00Z"},
		{"Europe/Berlin", "2026-01-31 09:30", "2026-01-31T08:30:00Z", "2026-01-31T08:30:00Z"},
		{"Europe/Berlin", "2026-01-31T09:30:00Z", "2026-01-31T09:30:00Z", "2026-01-31T09:30:00Z"},
		// The clocks skipped this midnight.
		{"America/Santiago", "2024-09-07", "2024-09-07T04:00:00Z", "2024-09-08T04:00:00Z"},
		{"America/Santiago", "2024-09-08", "2024-09-08T04:00:00Z", "2024-09-09T03:00:00Z"},
	} {
		zone, err := time.LoadLocation(c.zone)
		must.NoError(t, err)
		start, end, err := readDate("-to", c.text, zone)
		must.NoError(t, err)
		must.Eq(t, []string{c.start, c.end}, []string{start.UTC().Format(time.RFC3339), end.UTC().Format(time.RFC3339)}, must.Sprint(c))
	}
}

func TestABadWindowIsExplained(t *testing.T) {
	for args, want := range map[string]string{
		"-from 2026-02-30":                `-from is "2026-02-30": give a date such as`,
		"-to 31/01/2026":                  `-to is "31/01/2026": give a date such as`,
		"-from=":                          `-from is "": give a date such as`,
		"-from 0001-01-01":                `-from is "0001-01-01": give a date such as`,
		"-from 2026-02-01 -to 2026-01-31": "-from 2026-02-01 is not before -to 2026-01-31",
		"-from 2999-01-01":                "is in the future",
		"-from 2026-01-01 -since 7d":      "give only one",
		"-by node":                        "add -cluster",
		"-cluster -wait 5":                "from 1s to 10m",
		"-cluster -state-dir /x":          "remove -state-dir",
	} {
		code, _, stderr := run(strings.Fields("usage " + args)...)
		must.Eq(t, exitUsage, code, must.Sprint(args))
		must.StrContains(t, stderr, want)
	}
}
