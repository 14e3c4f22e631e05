package cli

import (
	"flag"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/duration"
	"github.com/gpushare/gpushare/internal/usage"
)

// usageOptions are the flags of `gpushare usage`.
type usageOptions struct{ since, from, to, by, wait string }

func usageFlags(in *invocation, set *flag.FlagSet) {
	set.StringVar(&in.usage.since, "since", "7d", "-since TIME: How far back to count, such as 12h, 7d or 4w (default 7d)")
	set.StringVar(&in.usage.from, "from", "", `-from DATE: The start, such as 2027-01-04 or "2027-01-04 09:00", in local time`)
	set.StringVar(&in.usage.to, "to", "", "-to DATE: The end; a day or a month counts in full (default now)")
	set.StringVar(&in.usage.by, "by", "job", "-by WHAT: One row for each job, task, owner, namespace, card or node (default job)")
	set.StringVar(&in.usage.wait, "wait", "10s", "-wait TIME: With -cluster, how long the nodes have to answer (default 10s)")
	set.BoolVar(&in.csv, "csv", false, "-csv: Print CSV, for a spreadsheet")
}

// readDate returns the start and the end of a month or a day. A time of day is both.
func readDate(name, text string, zone *time.Location) (start, end time.Time, err error) {
	for _, form := range []struct {
		layout       string
		months, days int
	}{
		{"2006-01", 1, 0}, {time.DateOnly, 0, 1}, {layout: "2006-01-02 15:04"}, {layout: "2006-01-02T15:04"},
		{layout: time.DateTime}, {layout: "2006-01-02T15:04:05"}, {layout: time.RFC3339},
	} {
		t, err := time.ParseInLocation(form.layout, text, zone)
		if err != nil || t.Year() < 1970 {
			continue
		}
		if form.months+form.days == 0 {
			return t, t, nil
		}
		day, _ := time.Parse(form.layout, text) // as typed, since a change of the clocks can skip midnight
		return startOf(day, zone), startOf(day.AddDate(0, form.months, form.days), zone), nil
	}
	return start, end, usagef(`%s is %q: give a date such as 2027-01-31, 2027-01, "2027-01-31 09:00" or 2027-01-31T09:00:00Z`, name, text)
}

// startOf is the first moment of a date.
func startOf(date time.Time, zone *time.Location) time.Time {
	t := time.Date(date.Year(), date.Month(), date.Day(), 0, 0, 0, 0, zone)
	if t.Day() != date.Day() {
		_, t = t.ZoneBounds()
	}
	return t
}

func (in *invocation) usageQuery(now time.Time) (q usage.Query, err error) {
	o, given := in.usage, func(name string) bool { return slices.Contains(in.flags, name) }
	q.By = o.by
	if q.Since, err = duration.Parse(o.since); err != nil {
		return q, usagef("-since is %q: give a length of time with its unit, such as 12h, 7d or 4w", o.since)
	}
	if given("from") {
		if q.From, _, err = readDate("-from", o.from, time.Local); err != nil {
			return q, err
		}
	}
	if given("to") {
		if _, q.Until, err = readDate("-to", o.to, time.Local); err != nil {
			return q, err
		}
	}
	switch err := q.Check(); {
	case given("since") && given("from"):
		return q, usagef("-since and -from both give the window's start: give only one")
	case err != nil:
		return q, usageError(err.Error())
	case given("to") && !q.From.Before(q.Until):
		return q, usagef("-from %s is not before -to %s: give the earlier date as -from", o.from, o.to)
	case q.From.After(now):
		return q, usagef("-from %s is in the future: it is now %s", o.from, now.Format(minute+" MST"))
	}
	return q, nil
}
