package report

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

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
	now        time.Time // a moment after the last record, so that it has a width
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
	from, now := h.From.UnixMilli(), h.Until.Add(firstStep)
	// The margin keeps a burst at the very end clear of its verdict's line and the edge.
	length := max(now.UnixMilli()-from, 2*firstStep.Milliseconds())
	return chart{
		canvas: c, history: h, now: now,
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
	c.hatch(x+24, 81, x+42, 93)
	c.text(x+48, 92, c.body, grey, "not measured")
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
		for x, end := c.time.at(a.Started), c.time.at(c.endOf(i)); x < end; x++ {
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
	next := c.now.UnixMilli()
	if i+1 < len(c.Points) {
		next = c.Points[i+1].From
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
			c.hatch(x, taskTop, x+1, taskBottom)
			c.hatch(x, cardTop, x+1, cardBottom)
		}
		if col.Share > 0 {
			c.fill(x, c.task.y(col.Share)-1, x+1, c.task.y(col.Share)+1, black)
		}
	}
	if len(c.Points) == 0 {
		const note = "No memory was measured"
		x, y := (left+right-c.bold.width(note))/2, (taskTop+taskBottom)/2
		c.erase(x-10, y-20, x+c.bold.width(note)+10, y+10)
		c.text(x, y, c.bold, grey, note)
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
