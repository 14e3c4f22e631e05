package cli

import "strings"

// narrator prints gpushare's own words beside a program's output.
type narrator struct {
	out    *screen
	status string
}

// Say prints a line that stays.
func (n *narrator) Say(text string) {
	n.Status("")
	n.out.line(dim.of("gpushare: %s", text))
	_ = n.out.flush() // stderr has nowhere to report to
}

// Status rewrites one line of a terminal. A pipe gets a line for each change.
func (n *narrator) Status(text string) {
	if text == n.status {
		return
	}
	if columns, _ := n.out.size(); columns > 0 && n.status != "" {
		const upAndErase = "\x1b[A\x1b[K"
		n.out.WriteString(strings.Repeat(upAndErase, (cells(harmless("gpushare: "+n.status))+columns-1)/columns))
	}
	if n.status = text; text != "" {
		n.out.line(dim.of("gpushare: %s", text))
	}
	_ = n.out.flush() // as in Say
}
