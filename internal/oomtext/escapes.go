package oomtext

import "bytes"

const (
	escape = 0x1b
	bell   = 0x07
)

// An escapeFilter drops a terminal's colours and links from a stream. Its value is where in a sequence the stream stands.
type escapeFilter uint8

const (
	inText escapeFilter = iota
	afterEscape
	inControl // ESC [ ..., up to a final byte
	inLink    // ESC ] ..., up to a bell or ESC \
)

// strip appends the text in output to plain. A line's end closes any sequence, so a stray ESC hides no later line.
func (f *escapeFilter) strip(plain, output []byte) []byte {
	for len(output) > 0 {
		if *f == inText {
			at := bytes.IndexByte(output, escape)
			if at < 0 {
				return append(plain, output...)
			}
			plain, output, *f = append(plain, output[:at]...), output[at+1:], afterEscape
			continue
		}
		b := output[0]
		output = output[1:]
		switch {
		case b == escape:
			*f = afterEscape
		case *f == afterEscape && b == '[':
			*f = inControl
		case *f == afterEscape && b == ']':
			*f = inLink
		case *f == afterEscape && b == '\\', *f == inControl && b >= '@', *f == inLink && b == bell:
			*f = inText
		case *f == afterEscape, b == '\n':
			plain, *f = append(plain, b), inText
		}
	}
	return plain
}
