package oomtext

import (
	"bytes"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/gpushare/gpushare/internal/size"
)

const (
	// amount captures a size's whole part, its decimals and its unit's first
	// letter. With no unit it is in bytes.
	amount = `(\d+(?:,\d{3})*)(?:\.(\d+))? ?(?:([KMGTPE])i?B)?`

	// reach is how far from its text a size may lie, in bytes.
	reach = 512

	// maxSized bounds the work for output that is nothing but errors.
	maxSized = 8

	// absurd stands for every larger size, so that sums cannot overflow. It is 1 PiB.
	absurd = 1 << 20 * size.GiB
)

// Asked returns the size of the failed allocation that the latest text named,
// or 0 if it has named none. The size may come in a later chunk than its text.
// A text with no size keeps that of a text in the same chunk or line, since a
// traceback often has both.
//
// Programs round what they print, so this is the least that they can have meant.
func (s *Scanner) Asked() size.MiB { return s.sizes.asked }

// sizes reads the sizes beside the texts that a Scanner finds.
type sizes struct {
	asked size.MiB
	open  []match // texts whose size may be yet to come, oldest first

	sameChunk bool // the latest text is in the chunk being scanned
	sameLine  bool // no line has ended since the latest text
}

// read takes the window, and the texts that end after its first old bytes.
func (z *sizes) read(window []byte, old int, found []match) {
	if len(found) > 0 {
		if !z.sameChunk && !z.lineLasts(window[old:found[0].end]) {
			z.asked, z.open = 0, z.open[:0]
		}
		z.sameChunk, z.sameLine, old = true, true, found[len(found)-1].end
	}
	z.sameLine = z.lineLasts(window[old:])

	for _, m := range found {
		if m.text.sizeAfter != nil || m.text.sizeBefore != nil {
			z.open = append(z.open, m)
		}
	}
	z.open = slices.Delete(z.open, 0, max(0, len(z.open)-maxSized))
	for i, m := range slices.Backward(z.open) {
		if parts := m.amountIn(window); parts != nil {
			// This text stays open, as the rest of its number may follow.
			z.asked, z.open = leastMeant(parts), slices.Delete(z.open, 0, i)
			return
		}
	}
}

func (z *sizes) lineLasts(output []byte) bool { return z.sameLine && bytes.IndexByte(output, '\n') < 0 }

// slide follows a window that has lost its first bytes, and has kept so many after them.
func (z *sizes) slide(lost, kept int) {
	for i := range z.open {
		z.open[i].end -= lost
	}
	z.open = slices.DeleteFunc(z.open, func(m match) bool { return m.end < len(m.text.words) || m.end > kept })
}

func (m match) amountIn(window []byte) [][]byte {
	if before := m.text.sizeBefore; before != nil {
		start := m.end - len(m.text.words)
		return before.FindSubmatch(window[max(0, start-reach):start])
	}
	return m.text.sizeAfter.FindSubmatch(window[m.end:min(len(window), m.end+reach)])
}

// leastMeant takes what amount captured. "5.00 GiB" may have been 4.995.
// Paddle, XGBoost and CatBoost write GB, but mean GiB.
func leastMeant(parts [][]byte) size.MiB {
	whole, decimals, unit := strings.ReplaceAll(string(parts[1]), ",", ""), string(parts[2]), string(parts[3])
	value, _ := strconv.ParseFloat(whole+"."+decimals, 64) // too many digits give infinity, which is cut below
	if unit != "" {
		value -= math.Pow10(-len(decimals)) / 2
		value = math.Ldexp(value, 10*strings.Index(" KMGTPE", unit))
	}
	return size.MiB(min(max(value/(1<<20), 0), float64(absurd)))
}
