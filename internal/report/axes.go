package report

import (
	"strconv"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

const day = 24 * time.Hour

// timeline maps Unix milliseconds to columns between left and right.
type timeline struct{ from, until int64 }

func (t timeline) x(millis int64) int {
	return left + int((min(max(millis, t.from), t.until)-t.from)*(right-left)/(t.until-t.from))
}

func (t timeline) at(moment time.Time) int { return t.x(moment.UnixMilli()) }

// tick returns a round interval, in milliseconds, that gives at most eight labels.
func (t timeline) tick() int64 {
	const s, m, h = time.Second, time.Minute, time.Hour
	least := (t.until - t.from) / 8
	for _, d := range []time.Duration{s / 10, s / 5, s / 2, s, 2 * s, 5 * s, 10 * s, 15 * s, 30 * s, m, 2 * m, 5 * m, 10 * m, 15 * m, 30 * m, h, 2 * h, 3 * h, 6 * h, 12 * h} {
		if d.Milliseconds() > least {
			return d.Milliseconds()
		}
	}
	return (least/day.Milliseconds() + 1) * day.Milliseconds()
}

// span writes milliseconds in the largest unit that unit, also in milliseconds, reaches.
func span(millis, unit int64) string {
	one, name := time.Second, " s"
	switch {
	case unit >= day.Milliseconds():
		one, name = day, " d"
	case unit >= time.Hour.Milliseconds():
		one, name = time.Hour, " h"
	case unit >= time.Minute.Milliseconds():
		one, name = time.Minute, " min"
	}
	tenths := (millis*10 + one.Milliseconds()/2) / one.Milliseconds()
	return strconv.FormatFloat(float64(tenths)/10, 'f', -1, 64) + name
}

// panel maps memory to rows between bottom and top.
type panel struct {
	top, bottom int
	most        size.MiB
}

func (p panel) y(m size.MiB) int {
	rows := size.MiB(p.bottom - p.top)
	// Rounding up keeps any use at all visible.
	return p.bottom - int((min(max(m, 0), p.most)*rows+p.most-1)/p.most)
}

// tick returns a power of two that leaves room for each label.
func (p panel) tick() size.MiB {
	tick := size.MiB(1)
	for tick*size.MiB(p.bottom-p.top) < p.most*26 {
		tick *= 2
	}
	return tick
}

func memoryLabel(m, tick size.MiB) string {
	if tick < size.GiB {
		return m.String()
	}
	return strconv.FormatInt(int64(m/size.GiB), 10) + " GiB"
}
