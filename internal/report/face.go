package report

import (
	"cmp"
	"image"
	"image/draw"
	"strings"

	"golang.org/x/image/font"
	"golang.org/x/image/font/opentype"
	"golang.org/x/image/math/fixed"
)

// face is a font that remembers its glyphs, since shaping them costs more than all the rest of a chart.
type face struct {
	own    *opentype.Font
	pixels float64
	glyphs map[rune]glyph
}

type glyph struct {
	mask    *image.Alpha
	advance int
}

func newFace(ttf []byte, pixels float64) (*face, error) {
	own, err := opentype.Parse(ttf)
	return &face{own, pixels, map[rune]glyph{}}, err
}

// glyph is for a rune that some font has, as legible sees to.
func (f *face) glyph(r rune) glyph {
	if g, ok := f.glyphs[r]; ok {
		return g
	}
	g := glyph{mask: &image.Alpha{}}
	sized, _ := opentype.NewFace(cmp.Or(f.fontFor(r), f.own), &opentype.FaceOptions{Size: f.pixels, DPI: 72, Hinting: font.HintingFull}) // never fails
	if bounds, mask, origin, advance, ok := sized.Glyph(fixed.Point26_6{}, r); ok {
		g = glyph{image.NewAlpha(bounds), advance.Round()}
		draw.Draw(g.mask, bounds, mask, origin, draw.Src)
	}
	f.glyphs[r] = g
	return g
}

func (f *face) width(s string) (w int) {
	for _, r := range s {
		w += f.glyph(r).advance
	}
	return w
}

// fit makes users' text ready to be drawn, within a width in pixels.
func (f *face) fit(s string, width int) string {
	if s = f.legible(s); f.width(s) <= width {
		return inDrawingOrder(s)
	}
	width -= f.width("…")
	for i, r := range s {
		if width -= f.glyph(r).advance; width < 0 {
			return inDrawingOrder(s[:i]) + "…"
		}
	}
	return s
}

// wrap breaks s between words into at most maxLines lines.
func (f *face) wrap(s string, width, maxLines int) []string {
	var lines []string
	for word := range strings.FieldsSeq(f.legible(s)) {
		if n := len(lines); n == 0 || n < maxLines && f.width(lines[n-1]+" "+word) > width {
			lines = append(lines, word)
		} else {
			lines[n-1] += " " + word
		}
	}
	for i := range lines {
		lines[i] = f.fit(lines[i], width)
	}
	return lines
}
