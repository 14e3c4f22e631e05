package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/duration"
	"github.com/gpushare/gpushare/internal/usage"
)

func showUsage(in *invocation) error {
	since, err := duration.Parse(in.since)
	if err != nil {
		return usagef("-since is %q: give a length of time with its unit, such as 12h, 7d or 4w", in.since)
	}
	query := usage.Query{Since: since, By: in.by}
	if err := query.Check(); err != nil {
		return usageError(err.Error())
	}
	if in.json && in.csv {
		return usagef("-json and -csv are two forms of one report: give only one")
	}
	report, err := readUsage(in.client(), query)
	switch {
	case err != nil:
		return err
	case in.json:
		return writeJSON(in.out, report, false)
	case in.csv:
		for _, note := range report.Notes {
			fmt.Fprintf(in.stderr, "gpushare: %s\n", harmless(note))
		}
		return printUsageCSV(in.out, report)
	}
	printUsage(in.out, report)
	return nil
}

// readUsage reads the store itself if there is no driver to ask.
func readUsage(client control.Client, query usage.Query) (usage.Report, error) {
	report, noDriver := client.Usage(query)
	if !errors.Is(noDriver, control.ErrNotRunning) {
		return report, noDriver
	}
	report, err := usage.Read(client.StateDir, query)
	if errors.Is(err, fs.ErrNotExist) {
		return report, noDriver
	}
	return report, err
}

func printUsage(out *screen, r usage.Report) {
	const minute = "2006-01-02 15:04"
	out.line(bold.of("Usage from %s to %s", r.From.Local().Format(minute), r.Until.Local().Format(minute+" MST")))
	out.notes(r.Notes)
	out.line()
	if len(r.Rows) == 0 {
		out.line(plain("No task wanted a card in that time."))
		return
	}
	header := row{dim.of("%s", strings.ToUpper(r.By))}
	for _, title := range []string{"RUNS", "BOOKED GiB-h", "USED GiB-h", "PEAK MiB", "ENOUGH MiB", "BUSY", "WAITED"} {
		header = append(header, dim.of("%s", title).toRight())
	}
	rows := []row{append(header, dim.of("OUTCOMES"))}
	for _, line := range r.Rows {
		rows = append(rows, usageRow(out.name(groupName(r.By, line)), line.Figures))
	}
	if len(r.Rows) > 1 {
		rows = append(rows, usageRow(bold.of("Total"), r.Total))
	}
	out.table(rows)
	printAdvice(out, r)
}

func usageRow(name span, f usage.Figures) row {
	used := plain("-")
	if f.Used != nil {
		used = plain("%.2f", *f.Used)
	}
	var outcomes []string
	for _, outcome := range usage.Outcomes {
		if runs := f.Outcomes[outcome]; runs > 0 {
			outcomes = append(outcomes, fmt.Sprintf("%d %s", runs, strings.ReplaceAll(outcome, "_", " ")))
		}
	}
	if f.Yields > 0 {
		outcomes = append(outcomes, fmt.Sprintf("yields: %d", f.Yields))
	}
	return row{
		name, plain("%d", f.Runs).toRight(), plain("%.2f", f.Booked).toRight(), used.toRight(), reading(f.Peak), reading(f.Enough), percentage(f.Busy),
		plain("%s", lengthOfTime(f.Waited)).toRight(), plain("%s", strings.Join(outcomes, ", ")),
	}
}

func percentage(p *int) span {
	if p == nil {
		return reading(nil)
	}
	return plain("%d%%", *p).toRight()
}

func groupName(by string, r usage.Row) string {
	switch {
	case by == "namespace":
		return r.Namespace
	case by == "task":
		return taskName(control.Task{Namespace: r.Namespace, Job: r.Job, Name: r.Task})
	case by != "card":
		return inNamespace(r.Namespace, r.Job+r.Owner)
	case r.Card == "":
		return "(no card)"
	case r.CardIndex != nil:
		return fmt.Sprintf("%d  %.12s", *r.CardIndex, r.Card)
	}
	return r.Card
}

func printAdvice(out *screen, r usage.Report) {
	if len(r.Advice)+len(r.Idle) == 0 {
		out.heading("Advice: no task is known to book far more than it uses")
		return
	}
	out.heading("Advice")
	for _, a := range r.Advice {
		out.paragraph(spaces(2), plain("%s books %s and peaked at %s. A smaller share would have left %.2f GiB-hours to others.",
			groupName("task", usage.Row{Group: a.Group}), a.Share, a.Peak, a.Saves))
		where := "In its device block, write"
		if a.Block == "gpu" {
			where = "In its gpu block, in place of any fraction, write"
		}
		out.line(plain("    %s: ", where), bold.of("%s", a.Write))
	}
	for _, idler := range r.Idle {
		name := groupName("task", usage.Row{Group: idler.Group})
		text := plain("%s booked %.2f GiB-hours and was busy %d%% of the time.", name, idler.Booked, idler.Busy)
		if idler.Pause > 0 {
			text = plain("%s holds its share and has done nothing for %s.", name, lengthOfTime(idler.Pause))
		}
		out.paragraph(spaces(2), text)
		out.line(plain("    Stop it while it has no work, or give it a time_limit."))
	}
}
