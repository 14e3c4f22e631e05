package report

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// silence is the longest time between readings that still counts as measured.
// A steady card's processes are listed once a second.
const silence = 3 * time.Second

// column is what one pixel of the time axis shows.
type column struct {
	running, measured bool
	// limit is 0 unless the attempt may borrow.
	limit, total size.MiB
	point
}

// columns keeps the highest readings of each pixel, so no peak is painted over.
func (c chart) columns() []column {
	columns := make([]column, right+2)
	for i, a := range c.Attempts {
		for x, end := c.time.at(a.Started), c.time.at(c.endOf(i)); x < end; x++ {
			columns[x] = column{running: true, limit: a.Limit, total: a.card(c.index).Total, point: point{Share: a.card(c.index).Share}}
		}
	}
	for i, p := range c.points {
		from, until := c.extent(i)
		x, end := c.time.x(from), max(c.time.x(until)-1, c.time.x(from)+1)
		// It is widened to the left, to stay clear of its verdict's line.
		if c.isPeak(i, until) {
			x = max(left, min(x, end+1-leastPeak))
		}
		for ; x <= end; x++ {
			col := &columns[x]
			if !col.measured || p.Task > col.Task {
				col.Task, col.Share = p.Task, p.Share
			}
			col.measured, col.Card = true, max(col.Card, p.Card)
		}
	}
	return columns
}

// isPeak reports whether a point, which stands until then, is followed by less or by nothing.
func (c chart) isPeak(i int, until int64) bool {
	if i+1 == len(c.points) {
		return true
	}
	p, next := c.points[i], c.points[i+1]
	return until < next.From || next.Task < p.Task || next.Card < p.Card
}

// extent is the time for which a point stands: until the next reading or its
// attempt's end, whichever is first, if that comes soon enough.
func (c chart) extent(i int) (from, until int64) {
	p := c.points[i]
	next := c.now.UnixMilli()
	if i+1 < len(c.points) {
		next = c.points[i+1].From
	}
	for _, a := range slices.Backward(c.Attempts) {
		if a.Started.UnixMilli() > p.Until {
			continue
		}
		// The watchdog may read the card once more after the exit.
		if a.ExitCode != nil {
			next = min(next, max(a.Ended.UnixMilli(), p.Until))
		}
		break
	}
	if next-p.Until > silence.Milliseconds() {
		return p.From, p.Until
	}
	return p.From, next
}

// endOf is the last moment at which attempt i can have been running.
func (c chart) endOf(i int) time.Time {
	switch {
	case c.Attempts[i].ExitCode != nil:
		return c.Attempts[i].Ended
	case i+1 < len(c.Attempts):
		return c.Attempts[i+1].Started
	}
	return c.now
}

func (c chart) readings() {
	// Equal columns are drawn as one, since most of a chart is level.
	columns := c.columns()
	for x, end := 0, 1; x < len(columns); x = end {
		col := columns[x]
		for end < len(columns) && columns[end] == col {
			end++
		}
		switch {
		case col.measured:
			c.fill(x, c.task.y(col.Task), end, c.task.bottom, blue)
			if col.Share > 0 {
				c.fill(x, c.task.y(col.Task), end, c.task.y(col.Share), red)
			}
			if col.limit > 0 {
				c.fill(x, c.task.y(min(col.Task, col.limit)), end, c.task.y(col.Share), green)
			}
			c.fill(x, c.card.y(col.Card), end, c.card.bottom, silver)
			c.fill(x, c.card.y(col.Task), end, c.card.bottom, blue)
		case col.running:
			c.hatch(x, c.task.top, end, c.task.bottom)
			c.hatch(x, c.card.top, end, c.card.bottom)
		}
		if col.Share > 0 {
			c.fill(x, c.task.y(col.Share)-1, end, c.task.y(col.Share)+1, black)
		}
		if col.total > 0 {
			c.fill(x, c.card.y(col.total)-2, end, c.card.y(col.total), grey)
		}
	}
	if len(c.points) == 0 {
		const note = "No memory was measured"
		x, y := (left+right-c.bold.width(note))/2, (c.task.top+c.task.bottom)/2
		c.erase(x-10, y-20, x+c.bold.width(note)+10, y+10)
		c.text(x, y, c.bold, grey, note)
	}
}

// labelBurst gives the size of the highest reading, if that is above the share.
func (c chart) labelBurst() {
	if len(c.points) == 0 {
		return
	}
	p := slices.MaxFunc(c.points, func(a, b point) int { return cmp.Compare(a.Task, b.Task) })
	if p.Share > 0 && p.Task > p.Share {
		label := p.Task.String()
		c.text(max(left, c.time.x(p.From)-c.bold.width(label)), c.task.y(p.Task)-4, c.bold, black, label)
	}
}
