package cli

import (
	"io"
	"strings"
)

// narrator prints gpushare's own words beside a program's output.
type narrator struct {
	out    *screen
	status string
	// midLine is true while the program has left a line unfinished where our words go.
	midLine bool
}

// beside returns a writer for output of the program's that goes to the same place as our words.
func (n *narrator) beside(to io.Writer) io.Writer { return sharedStream{n, to} }

type sharedStream struct {
	narrator *narrator
	to       io.Writer
}

func (s sharedStream) Write(p []byte) (int, error) {
	if len(p) > 0 {
		s.narrator.Status("")
		s.narrator.midLine = p[len(p)-1] != '\n'
	}
	return s.to.Write(p)
}

func (n *narrator) print(text string) {
	if n.midLine {
		n.out.line()
		n.midLine = false
	}
	n.out.line(dim.of("gpushare: %s", text))
}

// Say prints a line that stays.
func (n *narrator) Say(text string) {
	n.Status("")
	n.print(text)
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
		n.print(text)
	}
	_ = n.out.flush() // as in Say
}
