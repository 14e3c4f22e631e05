package cli

import (
	"encoding/csv"
	"fmt"
	"regexp"

	"github.com/gpushare/gpushare/internal/usage"
)

const months = "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|nov(ember)?|dec(ember)?"

var (
	// notText is what a spreadsheet could take for a formula, a number, a truth value or a date.
	notText = regexp.MustCompile(`(?i)^(\PL|(true|false)$|(` + months + `)[-/., ]*\d[-/., \d]*$)`)
	// laterFormula begins a cell of its own where the list separator is a semicolon.
	laterFormula = regexp.MustCompile(`;([\s"]*[-=+@])`)
)

// textCell marks a name as text with an apostrophe, where it needs one.
func textCell(name string) string {
	name = laterFormula.ReplaceAllString(harmless(name), ";'$1")
	if notText.MatchString(name) {
		return "'" + name
	}
	return name
}

// numberCell is empty for what was not measured.
func numberCell[T any](format string, figure *T) string {
	if figure == nil {
		return ""
	}
	return fmt.Sprintf(format, *figure)
}

// printUsageCSV has the same columns for every grouping. A cluster's has one more, at the end.
func printUsageCSV(out *screen, r usage.Report, withNode bool) error {
	lines := [][]string{append([]string{
		"namespace", "job", "task", "owner", "card", "runs", "booked_gib_hours", "used_gib_hours",
		"waited_seconds", "peak_mib", "enough_mib", "busy_percent", "yields",
	}, usage.Outcomes[:]...)}
	if withNode {
		lines[0] = append(lines[0], "node")
	}
	for _, row := range r.Rows {
		line := []string{
			textCell(row.Namespace), textCell(row.Job), textCell(row.Task), textCell(row.Owner), textCell(row.Card),
			fmt.Sprint(row.Runs), numberCell("%.6f", &row.Booked), numberCell("%.6f", row.Used), numberCell("%.3f", &row.Waited),
			numberCell("%d", row.Peak), numberCell("%d", row.Enough), numberCell("%d", row.Busy), fmt.Sprint(row.Yields),
		}
		for _, outcome := range usage.Outcomes {
			line = append(line, fmt.Sprint(row.Outcomes[outcome]))
		}
		if withNode {
			line = append(line, textCell(row.Node))
		}
		lines = append(lines, line)
	}
	return csv.NewWriter(out).WriteAll(lines)
}
