package report

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/size"
)

// The layout, in pixels. The picture ends where its last line of text does.
const (
	width, maxHeight = 960, 1100
	margin           = 20
	left, right      = 96, width - margin
	lineHeight       = 19

	taskTop, taskBottom = 132, 312
	cardTop, cardBottom = 350, 450
	attemptsTop         = 462
	axisY               = 492

	listedVerdicts, linesPerVerdict = 6, 3
)

// silence is the longest time between readings that still counts as measured.
// A steady card's processes are listed once a second.
const silence = 3 * time.Second

// chart draws a history as two panels: the task against its share, which may
// be a sliver of the card, and below it the whole card.
type chart struct {
	*canvas
	*history
	time       timeline
	task, card panel
}

func drawChart(c *canvas, h *history) ([]byte, error) {
	if err := c.reset(width, maxHeight); err != nil {
		return nil, err
	}
	ch := newChart(c, h)
	ch.heading()
	ch.grid(ch.task)
	ch.grid(ch.card)
	ch.readings()
	ch.attempts()
	ch.timeAxis()
	ch.markVerdicts()
	return c.encode(ch.listVerdicts(axisY + 76))
}

func newChart(c *canvas, h *history) chart {
	own, all := size.MiB(64), size.MiB(64)
	for _, a := range h.Attempts {
		own, all = max(own, a.Share), max(all, a.CardTotal)
	}
	for _, p := range h.Points {
		own, all = max(own, p.Task, p.Share), max(all, p.Card)
	}
	from := h.From.UnixMilli()
	// The margin keeps a burst at the very end clear of its verdict's line and the edge.
	length := max(h.Until.UnixMilli()-from, time.Second.Milliseconds())
	return chart{
		canvas: c, history: h,
		time: timeline{from, from + length + length/50},
		task: panel{taskTop, taskBottom, own + own/8},
		card: panel{cardTop, cardBottom, all},
	}
}

func (c chart) heading() {
	c.text(margin, 32, c.title, black, c.title.fit(fmt.Sprintf("GPU memory of task %s in job %s", c.Task, c.Job), right-margin))
	summary, share, card := "No share has been granted.", "its share", "the card's size"
	if len(c.Attempts) > 0 {
		a := c.Attempts[len(c.Attempts)-1]
		peak := "Peak not measured"
		if c.Peak != nil {
			peak = "Peak " + c.Peak.String()
		}
		summary = fmt.Sprintf("%s. Share %s on %s.", peak, a.Share, strings.Join(a.Cards, ", "))
		share, card = share+", "+a.Share.String(), card+", "+a.CardTotal.String()
	}
	c.text(margin, 56, c.body, black, c.body.fit(summary, right-margin))

	x := c.text(left, 92, c.bold, black, "This task")
	x = c.key(x, 92, 12, blue, "in use")
	x = c.key(x, 92, 12, red, "above its share")
	x = c.key(x, 92, 2, black, share)
	c.key(x, 92, 12, faint, "not measured")
	x = c.text(left, cardTop-12, c.bold, black, "Whole card")
	x = c.key(x, cardTop-12, 12, blue, "this task")
	x = c.key(x, cardTop-12, 12, silver, "other tasks and programs")
	c.key(x, cardTop-12, 2, grey, card)
}

// key draws one entry of a legend, and returns the x at which it ends.
func (c chart) key(x, y, thickness int, k ink, meaning string) int {
	c.fill(x+24, y-5-thickness/2, x+42, y-5+thickness/2, k)
	return c.text(x+48, y, c.body, grey, meaning)
}

func (c chart) grid(p panel) {
	for m, tick := size.MiB(0), p.tick(); m <= p.most; m += tick {
		c.fill(left, p.y(m), right, p.y(m)+1, faint)
		if len(c.Attempts)+len(c.Points) > 0 {
			label := memoryLabel(m, tick)
			c.text(left-8-c.body.width(label), p.y(m)+5, c.body, grey, label)
		}
	}
	c.fill(left, p.bottom, right, p.bottom+1, grey)
}

// column is what one pixel of the time axis shows.
type column struct {
	running, measured bool
	point
}

// columns keeps the highest readings of each pixel, so no peak is painted over.
func (c chart) columns() []column {
	columns := make([]column, right+2)
	for i, a := range c.Attempts {
		for x, end := c.time.at(a.Started), c.time.at(c.endOf(i)); x <= end; x++ {
			columns[x] = column{running: true, point: point{Share: a.Share}}
		}
	}
	for i, p := range c.Points {
		from, until := c.extent(i)
		for x, end := c.time.x(from), max(c.time.x(until)-1, c.time.x(from)+1); x <= end; x++ {
			col := &columns[x]
			if !col.measured || p.Task > col.Task {
				col.Task, col.Share = p.Task, p.Share
			}
			col.measured, col.Card = true, max(col.Card, p.Card)
		}
	}
	return columns
}

// extent is the time for which a point stands: until the next reading or its
// attempt's end, whichever is first, if that comes soon enough.
func (c chart) extent(i int) (from, until int64) {
	p := c.Points[i]
	next := c.Until.UnixMilli()
	if i+1 < len(c.Points) {
		next = c.Points[i+1].From
	}
	for _, a := range c.Attempts {
		if end := a.Ended.UnixMilli(); end >= p.Until {
			next = min(next, end)
		}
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
	return c.Until
}

func (c chart) readings() {
	for x, col := range c.columns() {
		switch {
		case col.measured:
			c.fill(x, c.task.y(col.Task), x+1, taskBottom, blue)
			if col.Share > 0 {
				c.fill(x, c.task.y(col.Task), x+1, c.task.y(col.Share), red)
			}
			c.fill(x, c.card.y(col.Card), x+1, cardBottom, silver)
			c.fill(x, c.card.y(col.Task), x+1, cardBottom, blue)
		case col.running:
			c.fill(x, taskTop, x+1, taskBottom, faint)
			c.fill(x, cardTop, x+1, cardBottom, faint)
		}
		if col.Share > 0 {
			c.fill(x, c.task.y(col.Share)-1, x+1, c.task.y(col.Share)+1, black)
		}
	}
	if len(c.Points) == 0 {
		const note = "No memory was measured"
		c.text((left+right-c.bold.width(note))/2, (taskTop+taskBottom)/2, c.bold, grey, note)
	}
}

// attempts draws a bar for each, with as much of its label as fits.
func (c chart) attempts() {
	c.text(left-8-c.body.width("Attempts"), attemptsTop+16, c.body, grey, "Attempts")
	for i, a := range c.Attempts {
		k, outcome := grey, "running"
		switch {
		case a.ExitCode != nil && *a.ExitCode == 0:
			k, outcome = green, "exit code 0"
		case a.ExitCode != nil:
			k, outcome = red, fmt.Sprint("exit code ", *a.ExitCode)
		case i+1 < len(c.Attempts):
			outcome = "end unknown"
		}
		x0, x1, room := c.time.at(a.Started), c.time.at(c.endOf(i)), right
		if i+1 < len(c.Attempts) {
			room = c.time.at(c.Attempts[i+1].Started) - 6
		}
		c.fill(x0, attemptsTop, max(x1-1, x0+1), attemptsTop+4, k)
		c.fill(x0, c.card.y(a.CardTotal)-2, x1+1, c.card.y(a.CardTotal), grey)
		number := strconv.Itoa(a.Number)
		for _, label := range []string{"attempt " + number + ": " + outcome, number + ": " + outcome, number} {
			if x0+c.body.width(label) <= room {
				c.text(x0, attemptsTop+19, c.body, k, label)
				break
			}
		}
	}
}

func (c chart) timeAxis() {
	if c.From.IsZero() {
		return
	}
	c.fill(left, axisY, right, axisY+1, grey)
	for t, tick := int64(0), c.time.tick(); c.time.from+t <= c.time.until; t += tick {
		x, label := c.time.x(c.time.from+t), span(t, tick)
		c.fill(x, axisY, x+1, axisY+5, grey)
		c.text(min(x-c.body.width(label)/2, width-2-c.body.width(label)), axisY+20, c.body, grey, label)
	}
	note := "Time since " + c.From.Format(time.DateTime) + " UTC."
	if c.StepMillis >= time.Second.Milliseconds() {
		note += " Each step shows the highest reading in " + span(c.StepMillis, c.StepMillis) + "."
	}
	if c.AttemptCount > len(c.Attempts) {
		note += fmt.Sprintf(" The last %d of %d attempts are marked.", len(c.Attempts), c.AttemptCount)
	}
	c.text(left, axisY+42, c.body, grey, note)
}

// number counts verdicts from the task's first, which may have been dropped.
func (c chart) number(i int) string { return strconv.Itoa(c.VerdictCount - len(c.Verdicts) + i + 1) }

// markVerdicts draws a line for each verdict, and a label above it. The latest
// have first call on the room, and a crowded one keeps only its number.
func (c chart) markVerdicts() {
	free := right
	for i, v := range slices.Backward(c.Verdicts) {
		name, k := describe(v.Kind)
		x := c.time.at(v.Time)
		for y := taskTop - 8; y < cardBottom; y += 8 {
			if y < taskBottom || y >= cardTop {
				c.fill(x+2, y, x+4, y+5, k)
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
		if start := end - c.bold.width(label); end > x-40 {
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
		return "Rerun: a neighbour took its memory", amber
	case control.OutOfMemory:
		return "Out of GPU memory", red
	case control.Unreadable:
		return "Stopped: card unreadable", red
	case control.Fault:
		return "Stopped: card fault", red
	case control.TimeLimit:
		return "Stopped: time limit", red
	case control.WaitedTooLong:
		return "Waited too long", red
	}
	return string(kind), amber
}
