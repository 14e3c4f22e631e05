package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpushare/gpushare/internal/cluster"
	"github.com/gpushare/gpushare/internal/model"
)

// clusterInterval is as often as the reports are sure to change.
const clusterInterval = 5 * time.Second

func clusterStatus(in *invocation) error {
	if slices.Contains(in.flags, "state-dir") {
		return usagef("-cluster asks Nomad and not a driver: remove -state-dir, and set NOMAD_ADDR")
	}
	reader, err := cluster.NewReader()
	if err != nil {
		return err
	}
	return in.showOrWatch(clusterInterval, func() error {
		view, err := reader.Read(context.Background())
		if err != nil {
			return err
		}
		if in.json {
			return writeJSON(in.out, view, in.watch)
		}
		printCluster(in.out, view)
		return nil
	})
}

func printCluster(out *screen, v cluster.View) {
	header := []span{bold.of("Cluster at %s", v.Address), dim.of("  %s", v.Time.Format(time.DateTime))}
	if v.Partial {
		header = append(header, yellow.of("  partial view"))
	}
	out.line(header...)
	out.notes(v.Notes)
	if len(v.Nodes) == 0 && !v.Partial {
		out.heading("No node runs gpushare. On a node that should, `gpushare doctor` says why.")
	}
	for _, n := range v.Nodes {
		printNode(out, n)
	}
	printBlocked(out, v)
}

func stateOf(state string) span {
	switch state {
	case "ready", "healthy", "running":
		return green.of("%s", state)
	case "down", "disconnected", "unhealthy":
		return red.of("%s", state)
	}
	return yellow.of("%s", state)
}

func printNode(out *screen, n *cluster.Node) {
	out.line()
	if n.Status == cluster.Unknown {
		out.line(bold.of("Node %s", n.Name), dim.of("  %.8s", n.ID))
	} else {
		out.line(bold.of("Node %s", n.Name), dim.of("  %.8s", n.ID), plain("  datacenter %s  ", n.Datacenter), stateOf(n.Status))
	}
	for _, problem := range n.Problems {
		out.paragraph(spaces(2), red.of("%s", problem))
	}
	for _, c := range n.Cards {
		printClusterCard(out, c, n.Partial)
		printTasks(out, slices.Concat(c.Holders, c.Asleep))
	}
	for _, c := range n.Skipped {
		out.paragraph(plain("Card %d  ", c.Index), yellow.of("skipped: %s", c.Reason))
	}
	if len(n.Other) > 0 {
		out.line(plain("On no known card"))
		printTasks(out, n.Other)
	}
	if len(n.Queue) > 0 {
		out.line(plain("Queue: %d waiting", len(n.Queue)))
	}
	for _, t := range firstOf(out, n.Queue, "status -cluster") {
		line := []span{plain("  -  "), out.name(clusterTaskName(t)), dim.of("  %.8s", t.Alloc)}
		if t.Position != nil {
			line[0] = plain("%3d. ", *t.Position)
		}
		if t.Share != nil {
			line = append(line, plain("  %s", andParked(t.Share.String(), t.Parked)))
		}
		out.line(line...)
		if t.Reason != nil {
			out.paragraph(spaces(5), dim.of("%s", *t.Reason))
		}
	}
}

func printClusterCard(out *screen, c *cluster.Card, partial bool) {
	shared := c.Index != nil && c.Usable != nil
	switch {
	case shared:
		out.line(plain("Card %s  %s  pool %s  ", model.Label(*c.Index, c.MIGDevice), c.Model, c.Pool), stateOf(c.State))
	case c.Whole != nil:
		out.line(plain("Card %s  %s  ", c.UUID, c.Model), stateOf(c.State))
	default:
		out.line(plain("Card %s", c.UUID))
		return
	}
	if c.Problem != "" {
		out.paragraph(spaces(2), red.of("%s", c.Problem))
	}
	bound := ""
	if partial {
		bound = "at least "
	}
	inUse := func(d *cluster.DeviceCount) string {
		if partial && d.DevicesInUse == 0 {
			return fmt.Sprintf("%s: ? of %d", d.Device, d.Devices)
		}
		return fmt.Sprintf("%s: %s%d of %d", d.Device, bound, d.DevicesInUse, d.Devices)
	}
	if shared {
		booked := row{plain("booked"), out.bar(normal, c.Booked, *c.Usable, 12), plain("%s%s of %s", bound, figure(c.Booked), *c.Usable)}
		if partial && c.Booked == 0 {
			booked = row{plain("booked"), plain("unknown, of %s", *c.Usable)}
		}
		if c.Device != "" {
			booked = append(booked, plain("%s", inUse(&c.DeviceCount)))
		}
		out.table([]row{booked})
	}
	if c.Spare != nil {
		out.line(plain("  spare   %s", inUse(c.Spare)))
	}
	if c.Whole != nil {
		out.line(plain("  whole   %s, from nomad-device-nvidia", inUse(c.Whole)))
	}
}

func printTasks(out *screen, tasks []cluster.Task) {
	if len(tasks) == 0 {
		return
	}
	rows := []row{{dim.of("TASK"), dim.of("ALLOC"), dim.of("STATE"), dim.of("USED").toRight(), dim.of("SHARE").toRight(), dim.of("BUSY").toRight()}}
	for _, t := range tasks {
		r := row{out.name(clusterTaskName(t)), dim.of("%.8s", t.Alloc), stateOf(andParked(string(t.State), t.Parked)), reading(t.Used), reading(t.Share), percentage(t.Busy)}
		if headline, _, _ := strings.Cut(t.LastEvent, ":"); headline != "" {
			r = append(r, dim.of("last event: %.30s", headline))
		}
		rows = append(rows, r)
	}
	out.table(rows)
}

func clusterTaskName(t cluster.Task) string {
	if t.Driver != "" {
		return "(" + t.Driver + ") " + taskName(t.Task)
	}
	return taskName(t.Task)
}

func printBlocked(out *screen, v cluster.View) {
	if len(v.Blocked) == 0 {
		heading := "Waiting in Nomad: none"
		if len(v.Notes) > 0 {
			heading += " that could be seen"
		}
		out.heading(heading)
		return
	}
	out.heading(fmt.Sprintf("Waiting in Nomad: %d", len(v.Blocked)))
	verdicts := map[string]span{
		cluster.FitYes: green.of("     Fits: "), cluster.FitClosed: yellow.of("     Closed: "),
		cluster.FitNever: red.of("     Never fits: "), cluster.Unknown: yellow.of("     Fit unknown: "),
	}
	for _, b := range firstOf(out, v.Blocked, "status -cluster") {
		var needs []string
		for _, r := range b.Requests {
			needs = append(needs, fmt.Sprintf("%d of %s", r.Count, r.Device))
		}
		if len(needs) == 0 {
			needs = []string{"a `gpu` block"}
		}
		times := ""
		if b.Count > 1 {
			times = fmt.Sprintf("%d allocations x ", b.Count)
		}
		out.line(spaces(2), out.name(inNamespace(b.Namespace, b.Job+"/"+b.Group)), plain("  %s%s, waited %s", times, strings.Join(needs, " + "), age(v.Time, b.Since)))
		if b.Fit != "" {
			out.paragraph(verdicts[b.Fit], plain("%s", b.FitReason))
		}
		if b.Reason != "" && b.Fit != cluster.FitNever {
			out.paragraph(spaces(5), dim.of("Nomad found: %s", b.Reason))
		}
	}
}
