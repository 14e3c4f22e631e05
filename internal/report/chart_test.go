package report

import (
	"bytes"
	"image"
	"image/png"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shoenig/test/must"
	"golang.org/x/image/font/gofont/goregular"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

const exceeded = "GPU share exceeded: the task used 10,650 MiB of its 6,000 MiB share on card 0 and was stopped. " +
	`A share of 11 GiB would have fitted: set memory = "11GiB" in its gpu block.`

func begun() *history {
	h := newHistory(Subject{Task: "train", Job: "resnet"})
	h.nextAttempt(0)
	return &h
}

func (h *history) nextAttempt(second float64) {
	h.begin(attempt{Number: h.AttemptCount + 1, Started: after(second), Cards: oneCard, Share: 6000, CardTotal: 24564})
}

func (h *history) steady(from, until float64, own, others size.MiB) {
	for second := from; second < until; second += 0.05 {
		h.sample(0, after(second), min(own, size.MiB(500+(second-from)*1e4)), others)
	}
}

func burst() *history {
	h := begun()
	h.steady(0.3, 8, 4200, 9000)
	h.sample(0, after(8), 10650, 9000)
	h.judge(verdict{after(8.05), control.ShareExceeded, exceeded, ""})
	h.end(after(8.1), 137)
	return h
}

func victim() *history {
	h := begun()
	h.steady(0.3, 20, 3000, 9000)
	for second := 20.0; second < 22; second += 0.05 {
		h.sample(0, after(second), 3000, 21000)
	}
	h.end(after(22), 1)
	h.judge(verdict{after(22), control.Rerun, "Retrying after a neighbour's burst: sweep/train used 19,800 MiB of its 6,000 MiB share. Attempt 2 of 4.", ""})
	h.nextAttempt(24)
	h.steady(24.3, 60, 5600, 6000)
	h.end(after(60), 0)
	return h
}

// month has one spike of one reading, and a day without readings.
func month() *history {
	h := begun()
	for second := 0.0; second < 30*86400; second += 2 {
		switch days := second / 86400; {
		case second == 9*86400:
			h.sample(0, after(second), 7000, 9000)
			h.judge(verdict{after(second), control.Reported, "The task used 7,000 MiB of its 6,000 MiB share.", ""})
		case days < 20 || days > 21:
			h.sample(0, after(second), size.MiB(3500+days*40+300*math.Sin(days*6.28)), size.MiB(6000*(int(days*1.3)%3)))
		}
	}
	return h
}

func crashLoop(attempts int) *history {
	h := newHistory(Subject{Task: "train", Job: "resnet"})
	for i := range attempts {
		second := float64(i) * 20
		h.nextAttempt(second)
		h.sample(0, after(second+1), 4000, 3000)
		h.sample(0, after(second+3), 10650, 3000)
		h.judge(verdict{after(second + 4), control.ShareExceeded, exceeded, ""})
		h.end(after(second+4), 137)
	}
	return &h
}

// picture draws h. To look at the pictures, run `go test -artifacts -v`.
func picture(t *testing.T, h *history) (*image.Paletted, chart) {
	t.Helper()
	var c canvas
	data, err := drawChart(&c, h)
	must.NoError(t, err)
	must.NoError(t, os.WriteFile(filepath.Join(t.ArtifactDir(), "chart.png"), data, 0o644))
	img, err := png.Decode(bytes.NewReader(data))
	must.NoError(t, err)
	return img.(*image.Paletted), newChart(&c, h)
}

func inkAt(img *image.Paletted, x, y int) ink {
	if index := img.ColorIndexAt(x, y); index%shades == shades-1 {
		return ink(index / shades)
	}
	return inks
}

// rowHas reports whether any pixel of the plot's row y is in the ink.
func rowHas(img *image.Paletted, y int, k ink) bool {
	for x := left; x <= right; x++ {
		if inkAt(img, x, y) == k {
			return true
		}
	}
	return false
}

func hatched(img *image.Paletted, x int) bool {
	y := taskBottom - hatchPitch
	return inkAt(img, x, y-(x+y)%hatchPitch) == silver
}

func TestChartShowsUseShareExcessAndTheRestOfTheCard(t *testing.T) {
	img, c := picture(t, burst())
	x := c.time.at(after(4))
	must.Eq(t, blue, inkAt(img, x, c.task.y(4000)))
	must.NotEq(t, blue, inkAt(img, x, c.task.y(4400)))
	must.Eq(t, black, inkAt(img, x, c.task.y(6000)))
	must.Eq(t, silver, inkAt(img, x, c.card.y(13000)))
	must.NotEq(t, silver, inkAt(img, x, c.card.y(14000)))
	must.Eq(t, red, inkAt(img, c.time.at(after(8)), c.task.y(10600)))
}

func TestChartShowsTheShareTheLoanAndTheExcessApart(t *testing.T) {
	h := begun()
	h.latest().Limit = 12000
	h.steady(0.3, 8, 14000, 1000)
	img, c := picture(t, h)
	for used, want := range map[size.MiB]ink{3000: blue, 9000: green, 13000: red} {
		must.Eq(t, want, inkAt(img, c.time.at(after(4)), c.task.y(used)), must.Sprint(used))
	}
}

func TestChartMarksAndSpellsOutAVerdict(t *testing.T) {
	img, c := picture(t, victim())
	must.Eq(t, amber, inkAt(img, c.time.at(after(22))+2, taskTop))
	must.True(t, rowHas(img, taskTop-18, amber), must.Sprint("no label above the mark"))
	must.True(t, rowHas(img, axisY+72, amber), must.Sprint("no entry below the chart"))
	must.Eq(t, inks, inkAt(img, c.time.at(after(23)), taskBottom-5), must.Sprint("memory is drawn between attempts"))
}

func TestChartDoesNotStretchAReadingTakenJustAfterAnExit(t *testing.T) {
	h := begun()
	h.steady(0.3, 2, 3000, 9000)
	h.sample(0, after(2.1), 3000, 21000)
	h.end(after(2), 1)
	h.nextAttempt(4)
	h.steady(4.3, 6, 5600, 0)
	img, c := picture(t, h)
	must.Eq(t, inks, inkAt(img, c.time.at(after(3)), taskBottom-5))
	must.True(t, hatched(img, c.time.at(after(4.1))))
}

func TestChartOfAMonthShowsOneSpikeAndDoesNotDrawAGapAsZero(t *testing.T) {
	img, c := picture(t, month())
	must.Eq(t, red, inkAt(img, c.time.at(after(9*86400)), c.task.y(6900)))
	must.True(t, hatched(img, c.time.at(after(20.5*86400))))
}

func TestChartShowsASingleReading(t *testing.T) {
	h := begun()
	h.sample(0, start, 700, 0)
	img, c := picture(t, h)
	must.Eq(t, blue, inkAt(img, left+100, c.task.y(600)))
}

func TestChartOfAnUnmeasuredTaskShowsNoUse(t *testing.T) {
	h := begun()
	h.judge(verdict{after(12), control.Unreadable, "GPU unreadable: card 0 gave no reading for 12 s. The task is not to blame.", ""})
	h.end(after(12), 137)
	img, c := picture(t, h)
	must.False(t, rowHas(img, taskBottom-1, blue))
	must.True(t, hatched(img, c.time.at(after(3))))
}

func TestChartOfATaskThatNeverRanGivesTheReason(t *testing.T) {
	h := newHistory(Subject{Task: "train", Job: "resnet"})
	bare, _ := picture(t, &h)
	h.judge(verdict{start, control.WaitedTooLong, "Waited too long: no share came free within max_wait, 10m.", ""})
	img, _ := picture(t, &h)
	must.Greater(t, bare.Rect.Dy(), img.Rect.Dy())
}

func TestChartOfEndlessRestartsAndOddNamesFitsThePicture(t *testing.T) {
	h := crashLoop(70)
	h.Task, h.Job = "訓練\x1b[2J\u202e\xff", strings.Repeat("long", 300)
	for i := range h.Verdicts {
		h.Verdicts[i].Message = clip(strings.Repeat(exceeded, 9))
	}
	img, _ := picture(t, h)
	must.Less(t, maxHeight, img.Rect.Dy())
	for y := range img.Rect.Dy() {
		must.Zero(t, img.ColorIndexAt(width-1, y), must.Sprintf("row %d runs off the edge", y))
	}
}

func TestChartShowsTheBurstOfOneReadingOnTheSecondCard(t *testing.T) {
	h := newHistory(Subject{Task: "訓練-שלום-भारत", Job: "обучение"})
	h.begin(attempt{Number: 1, Started: start, Cards: []string{oneCard[0], "card 3 (Tesla T4)"}, Share: 6000, CardTotal: 24564, Others: []Card{{Share: 6000, Total: 15360}}})
	for second := 0.0; second < 600; second++ {
		h.sample(0, after(second), 2000, 9000)
		h.sample(1, after(second), 4000, 0)
	}
	h.sample(1, after(600), 10650, 0)
	h.judge(verdict{after(600.02), control.ShareExceeded, exceeded, ""})
	h.end(after(600.03), 137)
	img, c := picture(t, &h)
	must.False(t, rowHas(img, c.lanes[0].task.y(6500), red))
	must.Eq(t, blue, inkAt(img, left+100, c.lanes[1].task.y(3900)))
	wide := 0
	for x := left; x <= c.time.at(after(600))+1; x++ {
		if inkAt(img, x, c.lanes[1].task.y(9000)) == red {
			wide++
		}
	}
	must.GreaterEq(t, 6, wide)
}

func TestNamesInAnyScriptCanBeToldApart(t *testing.T) {
	if _, err := os.Stat("/usr/share/fonts/opentype/unifont/unifont.otf"); err != nil {
		testenv.Missing(t, "Debian's fonts-unifont")
	}
	f, err := newFace(goregular.TTF, 14)
	must.NoError(t, err)
	shapes := map[string]bool{}
	for _, r := range "?訓練학습אبभท" {
		must.Eq(t, string(r), f.legible(string(r)))
		shapes[string(f.glyph(r).mask.Pix)] = true
	}
	must.MapLen(t, 9, shapes)
	must.Eq(t, `a\x1b\u202e\U0002a6d6`, f.legible("a\x1b\u202e\U0002a6d6"))
	must.Eq(t, "task דג בא 12 in", inDrawingOrder("task אב גד 12 in"))
}

// BenchmarkRedraw is a chart's whole cost: draw, encode, write.
func BenchmarkRedraw(b *testing.B) {
	for name, h := range map[string]*history{"burst": burst(), "month": month(), "restarts": crashLoop(5000)} {
		b.Run(name, func(b *testing.B) {
			var c canvas
			f := filesOf(subject(b))
			must.NoError(b, f.store(nil, h.encodePast(), ""))
			b.ReportAllocs()
			for b.Loop() {
				must.NoError(b, job{files: f, history: h}.draw(&c))
			}
		})
	}
}
