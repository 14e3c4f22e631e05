package cli

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"unicode"

	"golang.org/x/term"
	"golang.org/x/text/width"
)

// style is the parameter of a terminal's SGR sequence.
type style string

const (
	normal style = ""
	bold   style = "1"
	dim    style = "2"
	red    style = "31"
	green  style = "32"
	yellow style = "33"
	cyan   style = "36"
)

// span is text in one style. Everything printed is made by style.of, so no
// name or message can reach the terminal unescaped.
type span struct {
	text  string
	style style
	right bool // in a table, aligned to the right
}

func (s style) of(format string, args ...any) span {
	return span{text: harmless(fmt.Sprintf(format, args...)), style: s}
}

func plain(format string, args ...any) span { return normal.of(format, args...) }

func (s span) toRight() span {
	s.right = true
	return s
}

// harmless spells out, as Go would, whatever could move the cursor, end the
// line or reorder the text. Invalid bytes become U+FFFD.
func harmless(text string) string {
	var out strings.Builder
	for _, r := range text {
		if unicode.IsGraphic(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return out.String()
}

// cells is how many columns text takes on a terminal.
func cells(text string) (n int) {
	for _, r := range text {
		switch kind := width.LookupRune(r).Kind(); {
		case unicode.Is(unicode.Mn, r):
		case kind == width.EastAsianWide, kind == width.EastAsianFullwidth:
			n += 2
		default:
			n++
		}
	}
	return n
}

// screen gathers output, so that it is written at once and checked once.
type screen struct {
	bytes.Buffer
	to       io.Writer
	terminal *os.File // nil when piped
	colour   bool
}

func newScreen(to io.Writer) *screen {
	s := &screen{to: to}
	if file, ok := to.(*os.File); ok && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb" {
		s.terminal, s.colour = file, os.Getenv("NO_COLOR") == ""
	}
	return s
}

// size is zero for a pipe, and for a terminal that does not say.
func (s *screen) size() (columns, rows int) {
	if s.terminal != nil {
		columns, rows, _ = term.GetSize(int(s.terminal.Fd()))
	}
	return max(columns, 0), max(rows, 0)
}

func (s *screen) line(spans ...span) {
	for _, part := range spans {
		if s.colour && part.style != normal {
			s.WriteString("\x1b[" + string(part.style) + "m" + part.text + "\x1b[m")
		} else {
			s.WriteString(part.text)
		}
	}
	s.WriteByte('\n')
}

// paragraph puts text after a lead. On a terminal it wraps, indented past the lead.
func (s *screen) paragraph(lead, text span) {
	columns, _ := s.size()
	indent, line := cells(lead.text), ""
	for word := range strings.SplitSeq(text.text, " ") {
		if columns > 0 && line != "" && indent+cells(line+word) > columns {
			s.line(lead, text.style.of("%s", strings.TrimRight(line, " ")))
			lead, line = spaces(indent), ""
		}
		line += word + " "
	}
	s.line(lead, text.style.of("%s", strings.TrimRight(line, " ")))
}

func (s *screen) heading(text string) {
	s.line()
	s.line(bold.of("%s", text))
}

type row []span

// table aligns rows, and leaves out a column that is empty throughout.
func (s *screen) table(rows []row) {
	widths := map[int]int{}
	for _, r := range rows {
		for i, cell := range r {
			widths[i] = max(widths[i], cells(cell.text))
		}
	}
	for _, r := range rows {
		var line []span
		owed := 0 // spaces, written only if text follows
		for i, cell := range r {
			if widths[i] == 0 {
				continue
			}
			before, after := 0, widths[i]-cells(cell.text)
			if cell.right {
				before, after = after, before
			}
			if owed += 2 + before; cell.text != "" {
				line, owed = append(line, spaces(owed), cell), 0
			}
			owed += after
		}
		s.line(line...)
	}
}

func spaces(n int) span { return plain("%*s", n, "") }

func (s *screen) flush() error {
	_, err := s.WriteTo(s.to)
	s.Reset()
	return err
}

// repaint replaces what the terminal shows with as much as fits. It leaves
// no mode set, so Ctrl-C needs no cleaning up.
func (s *screen) repaint() error {
	const home, noWrap, wrap, eraseLine, eraseBelow = "\x1b[H", "\x1b[?7l", "\x1b[?7h", "\x1b[K", "\x1b[J"
	lines := strings.Split(strings.TrimSuffix(s.String(), "\n"), "\n")
	if _, rows := s.size(); rows > 2 && len(lines) >= rows {
		lines = append(lines[:rows-2], fmt.Sprintf("(%d more lines)", len(lines)-rows+2))
	}
	s.Reset()
	s.WriteString(home + noWrap)
	for _, line := range lines {
		s.WriteString(eraseLine + line + "\n")
	}
	s.WriteString(eraseBelow + wrap)
	return s.flush()
}
