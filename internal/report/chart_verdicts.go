package report

import (
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/gpushare/gpushare/internal/control"
)

// number counts verdicts from the task's first, which may have been dropped.
func (c chart) number(i int) string { return strconv.Itoa(c.VerdictCount - len(c.Verdicts) + i + 1) }

// markVerdicts draws a line for each verdict, and a label above it. The latest
// have first call on the room: a crowded one keeps only its number, or its line.
func (c chart) markVerdicts() {
	free := right
	for i, v := range slices.Backward(c.Verdicts) {
		name, k := describe(v.Kind)
		x := c.time.at(v.Time)
		for _, l := range c.lanes {
			for y := l.task.top - 8; y < l.card.bottom; y += 8 {
				if y < l.task.bottom || y >= l.card.top {
					c.fill(x+2, y, x+4, y+5, k)
				}
			}
		}
		earlier := margin
		if i > 0 {
			earlier = c.time.at(c.Verdicts[i-1].Time) + 24
		}
		label := "[" + c.number(i) + "] " + name
		end := min(free, x+c.bold.width(label)/2)
		if end-c.bold.width(label) < earlier {
			label = "[" + c.number(i) + "]"
			end = min(free, x+c.bold.width(label)/2+3)
		}
		if start := end - c.bold.width(label); end > x {
			c.text(start, taskTop-14, c.bold, k, label)
			free = start - 6
		}
	}
}

// listVerdicts spells out the latest verdicts from y down, and returns the picture's height.
func (c chart) listVerdicts(y int) int {
	first := max(0, len(c.Verdicts)-listedVerdicts)
	if c.VerdictCount > listedVerdicts {
		c.text(left, y, c.body, grey, fmt.Sprintf("The last %d of %d verdicts. The JSON file beside this one has the last %d.", listedVerdicts, c.VerdictCount, len(c.Verdicts)))
		y += lineHeight + 8
	}
	for i := first; i < len(c.Verdicts); i++ {
		v := c.Verdicts[i]
		name, k := describe(v.Kind)
		number, after := "["+c.number(i)+"]", v.Time.Sub(c.From).Milliseconds()
		c.text(left-8-c.bold.width(number), y, c.bold, k, number)
		x := c.text(left, y, c.bold, k, name)
		c.text(x, y, c.body, grey, fmt.Sprintf("   at %s, %s UTC", span(after, after), v.Time.Format(time.DateTime)))
		for _, line := range c.body.wrap(v.Message, right-left, linesPerVerdict) {
			y += lineHeight
			c.text(left, y, c.body, black, line)
		}
		y += lineHeight + 8
	}
	return y - lineHeight + 4
}

// describe names a verdict: in red if it ended the task, else in amber.
func describe(kind control.VerdictKind) (string, ink) {
	switch kind {
	case control.ShareExceeded:
		return "Stopped: above its share", red
	case control.Reported:
		return "Above its share, left running", amber
	case control.Rerun:
		return "Rerun: out of GPU memory", amber
	case control.OutOfMemory:
		return "Out of GPU memory", red
	case control.Unreadable:
		return "Stopped: card unreadable", red
	case control.Fault:
		return "Stopped: card fault", red
	case control.TimeLimit:
		return "Stopped: time limit", red
	case control.Yield:
		return "Made way for another task", amber
	case control.WakeFailed:
		return "Failed to wake", amber
	case control.WaitedTooLong:
		return "Waited too long", red
	}
	return string(kind), amber
}
