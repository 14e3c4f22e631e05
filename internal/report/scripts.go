package report

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"unicode"

	"golang.org/x/image/font/opentype"
	"golang.org/x/text/unicode/bidi"
)

// The chart's own font has Latin, Greek and Cyrillic. This file is for names in any other script.

// widerFonts are those of the node's fonts that are tried, best looking first. Unifont has nearly every script.
var widerFonts = []string{"dejavusans.ttf", "notosanscjk-regular.ttc", "unifont.otf", "unifont.ttf"}

// nodeFonts stay open, so that only the glyphs in use take memory.
var nodeFonts = sync.OnceValue(func() (fonts []*opentype.Font) {
	paths := map[string]string{}
	_ = filepath.WalkDir("/usr/share/fonts", func(path string, _ fs.DirEntry, _ error) error {
		paths[strings.ToLower(filepath.Base(path))] = path
		return nil
	})
	for _, name := range widerFonts {
		file, err := os.Open(paths[name])
		if err != nil {
			continue
		}
		if all, err := opentype.ParseCollectionReaderAt(file); err == nil {
			if first, err := all.Font(0); err == nil {
				fonts = append(fonts, first)
			}
		}
	}
	return fonts
})

// fontFor is nil if no font has the rune.
func (f *face) fontFor(r rune) *opentype.Font {
	has := func(font *opentype.Font) bool {
		index, _ := font.GlyphIndex(nil, r) // 0 on an error too
		return index != 0
	}
	if has(f.own) {
		return f.own
	}
	if i := slices.IndexFunc(nodeFonts(), has); i >= 0 {
		return nodeFonts()[i]
	}
	return nil
}

// legible spells out what cannot be drawn, as \u8a13, so that different names still look different.
func (f *face) legible(s string) string {
	return spellOut(s, func(r rune) bool {
		_, drawn := f.glyphs[r]
		return drawn || f.fontFor(r) != nil
	})
}

// spellOut escapes control characters, and whatever else cannot be shown.
func spellOut(s string, canShow func(rune) bool) string {
	var b strings.Builder
	for _, r := range s {
		if unicode.IsGraphic(r) && canShow(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return b.String()
}

// inDrawingOrder turns Hebrew and Arabic words around, as a line is drawn from the left.
func inDrawingOrder(s string) string {
	rightToLeft := func(r rune) bool {
		p, _ := bidi.LookupRune(r)
		return p.Class() == bidi.R || p.Class() == bidi.AL
	}
	line := []rune(s)
	for start := 0; start < len(line); start++ {
		if !rightToLeft(line[start]) {
			continue
		}
		last := start
		for i := start; i < len(line) && (rightToLeft(line[i]) || !unicode.IsLetter(line[i]) && !unicode.IsDigit(line[i])); i++ {
			if rightToLeft(line[i]) {
				last = i
			}
		}
		slices.Reverse(line[start : last+1])
		start = last
	}
	return string(line)
}
