package report

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shoenig/test/must"
	"pgregory.net/rapid"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/size"
)

func TestThinningKeepsEveryReadingUnderAPointAtItsTime(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		h, at := newHistory(Subject{}), start
		pauses := rapid.SliceOfN(rapid.Int64Range(0, day.Milliseconds()), 1, 9).Draw(t, "pauses")
		uses := rapid.SliceOfN(rapid.Int64Range(0, 80_000), 1, 99).Draw(t, "uses")
		var readings []point
		for i := range rapid.IntRange(1, 5*maxPoints).Draw(t, "count") {
			at = at.Add(time.Duration(pauses[i%len(pauses)]) * time.Millisecond)
			own := size.MiB(uses[i%len(uses)])
			h.sample(0, at, own, 100)
			readings = append(readings, point{From: at.UnixMilli(), Task: own, Card: own + 100})
		}
		must.LessEq(t, maxPoints, len(h.Points))
		for _, r := range readings {
			p := h.Points[slices.IndexFunc(h.Points, func(p point) bool { return p.Until >= r.From })]
			if p.From > r.From || p.Until-p.From >= h.StepMillis || p.Task < r.Task || p.Card < r.Card {
				t.Fatalf("reading %+v is not under point %+v", r, p)
			}
		}
	})
}

func TestThinningNeverAddsUpPeaksFromDifferentMoments(t *testing.T) {
	h := newHistory(Subject{})
	h.sample(0, start, 20000, 1000)
	h.sample(0, start, 1000, 20000)
	must.Eq(t, 21000, h.Points[0].Card)
}

func TestAClockSetBackLosesNoPeakAndKeepsPointsInOrder(t *testing.T) {
	h := newHistory(Subject{})
	h.sample(0, after(100), 1, 0)
	h.sample(0, after(50), 9000, 0)
	must.Eq(t, []point{{after(100).UnixMilli(), after(100).UnixMilli(), 9000, 9000, 0}}, h.Points)
}

func TestATaskThatRestartsForEverHasABoundedReport(t *testing.T) {
	h := crashLoop(20_000)
	h.judge(verdict{h.Until, control.Fault, clip(strings.Repeat("é", 1<<20)), ""})
	data, err := json.MarshalIndent(h, "", " ")
	must.NoError(t, err)
	must.Less(t, 128<<10, len(data))
	must.Eq(t, 20_000, h.AttemptCount)
	must.Len(t, maxEvents, h.Attempts)
	must.Eq(t, control.Fault, h.Verdicts[maxEvents-1].Kind)
}
