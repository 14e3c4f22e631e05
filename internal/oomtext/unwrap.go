package oomtext

import "bytes"

// Python's rich wraps what it prints, even into a pipe, in three ways:
//
//	[12:00:07] ERROR    CUDA out of       train.py:12    a log record: padded, with a
//	                    memory. Tried to                 file name and then a margin
//	│ CUDA out of    │                                   a panel
//	│ memory.        │
//	RuntimeError: CUDA out of·                           a traceback or a print: the line
//	memory.                                              keeps one space, or is full
const (
	// columns is the width that rich takes for a pipe.
	columns = 80

	// shortLine is a length below which no wrapped line is looked for.
	shortLine = 16

	panelSide = "│"
)

// An unwrapper joins the lines that rich has wrapped. Output that only looks
// wrapped is joined too, which loses no text.
type unwrapper struct {
	column    int // bytes so far in the line, as it was printed
	fileWidth int // of the latest file name, with the space before it

	seam     seam // the latest line's end that may be a wrap
	held     bool // the next byte decides whether seam is a wrap, so its newline is not in the window yet
	inMargin bool // seam was a wrap, and the next line's text has not begun
}

// A seam describes the end of a line.
type seam struct {
	tail        int  // bytes after the line's text: padding, and a file name or a panel's side
	panel       bool // the line ends in a panel's side
	needsMargin bool // the line is padded, so it goes on only in a line with a margin
	wordAt      int  // the column of the last word, if that word reaches the edge; else -1
}

// append adds output to the window. A join may cut the end of what was there; kept is how much of that is left.
func (u *unwrapper) append(window, output []byte) (_ []byte, kept int) {
	kept = len(window)
	for len(output) > 0 {
		switch {
		case u.held:
			u.held = false
			u.inMargin = u.isMargin(output[0]) || !u.seam.needsMargin && output[0] != '\n'
			if !u.inMargin {
				window = append(window, '\n')
			}
		case u.inMargin:
			for len(output) > 0 && u.isMargin(output[0]) {
				u.column, output = u.column+1, output[1:]
			}
			if len(output) > 0 {
				window, kept = u.join(window, kept)
			}
		default:
			end := u.nextSeam(output)
			window = append(window, output[:end]...)
			if end == len(output) {
				return window, kept
			}
			if u.held = u.readSeam(window[max(0, len(window)-u.column):]); !u.held {
				window = append(window, '\n')
			}
			u.column, output = 0, output[end+1:]
		}
	}
	return window, kept
}

func (u *unwrapper) isMargin(b byte) bool {
	return b == ' ' || u.seam.panel && (b == panelSide[0] || b == panelSide[1] || b == panelSide[2])
}

// join replaces the seam's tail with one space. A word that began at the margin
// and reached the edge was too long for a line, so its parts get no space.
func (u *unwrapper) join(window []byte, kept int) ([]byte, int) {
	u.inMargin = false
	end := max(0, len(window)-u.seam.tail)
	switch {
	case u.seam.wordAt == u.column:
		return window[:end], min(kept, end)
	case end < len(window):
		return window[:end+1], min(kept, end+1)
	}
	return append(window, ' '), kept
}

// nextSeam returns the offset of the first newline that may be a wrap, or else the
// length of output, and moves column there. Nearly all output goes through here alone.
func (u *unwrapper) nextSeam(output []byte) int {
	start := -u.column // of the line
	for at, length := 0, 0; ; at = start {
		// Most lines are as long as the last. With that guess the processor
		// starts on the next line before this search has ended.
		rest := output[at:]
		if length >= len(rest) || rest[length] != '\n' || bytes.IndexByte(rest[:length], '\n') >= 0 {
			length = bytes.IndexByte(rest, '\n')
		}
		if length < 0 {
			u.column = len(output) - start
			return len(output)
		}
		end := at + length
		switch width := end - start; {
		case width < shortLine:
			end += bytes.LastIndexByte(output[end:min(len(output), end+shortLine)], '\n')
		case width == columns, end == 0, end+1 == len(output),
			output[end-1] == ' ', output[end-1] == panelSide[2], output[end+1] == ' ':
			u.column = width
			return end
		}
		start = end + 1
	}
}

// readSeam reports whether the line may go on in the next. It gets only the
// end of a line that began before the window.
func (u *unwrapper) readSeam(line []byte) bool {
	text, panel := bytes.CutSuffix(line, []byte(" "+panelSide))
	if file := fileColumn(text); file > 0 {
		text, u.fileWidth = text[:len(text)-file], file
	}
	padded := len(text)
	for len(text) > 0 && text[len(text)-1] == ' ' {
		text = text[:len(text)-1]
	}
	tail := len(line) - len(text)
	u.seam = seam{tail: tail, panel: panel, needsMargin: tail > 1, wordAt: -1}
	if padded == len(text) || tail == u.fileWidth {
		u.seam.wordAt = u.column - len(line) + bytes.LastIndexByte(text, ' ') + 1
	}
	return tail > 0 || u.column == columns
}

// fileColumn returns the length of a last word such as " train.py:12" or " <string>:1", or 0.
func fileColumn(line []byte) int {
	end := len(line)
	for end > 0 && '0' <= line[end-1] && line[end-1] <= '9' {
		end--
	}
	if end == len(line) || !bytes.HasSuffix(line[:end], []byte(".py:")) && !bytes.HasSuffix(line[:end], []byte(">:")) {
		return 0
	}
	if space := bytes.LastIndexByte(line, ' '); space >= 0 {
		return len(line) - space
	}
	return 0
}
