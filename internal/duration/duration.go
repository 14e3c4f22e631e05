// Package duration reads lengths of time as people type them.
package duration

import (
	"errors"
	"regexp"
	"strconv"
	"strings"
	"time"
)

var (
	longUnits = strings.NewReplacer(" ", "",
		"seconds", "s", "second", "s", "secs", "s", "sec", "s", "minutes", "m", "minute", "m", "mins", "m", "min", "m",
		"hours", "h", "hour", "h", "hrs", "h", "hr", "h", "days", "d", "day", "d", "weeks", "w", "week", "w")
	daysOrWeeks = regexp.MustCompile(`[0-9]*\.?[0-9]+[dw]`)
	hoursIn     = map[byte]float64{'d': 24, 'w': 7 * 24}
)

// Parse reads what time.ParseDuration does, and "90d", "2w" or "1 day 12 hours". It refuses a negative length.
func Parse(text string) (time.Duration, error) {
	inHours := daysOrWeeks.ReplaceAllStringFunc(longUnits.Replace(strings.ToLower(text)), func(term string) string {
		count, _ := strconv.ParseFloat(term[:len(term)-1], 64) // one out of range is refused below
		return strconv.FormatFloat(count*hoursIn[term[len(term)-1]], 'f', -1, 64) + "h"
	})
	length, err := time.ParseDuration(inHours)
	if err == nil && length < 0 {
		return 0, errors.New("a length of time cannot be negative")
	}
	return length, err
}
