package main

import (
	"context"
	"fmt"
	"math"
	"time"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// kernels is one step of a trainer, or one request: so many launches that each take so long.
type kernels struct {
	how      string
	launches int
	each     time.Duration
}

func (k kernels) time() time.Duration { return time.Duration(k.launches) * k.each }

func (k kernels) String() string {
	return fmt.Sprintf("%s of %s", map[string]string{"plain": "kernels", "copy": "kernels", "graph": "graphs"}[k.how], k.each)
}

// player is a task that works, or with a gap one that answers requests.
type player struct {
	gpu string
	kernels
	gap time.Duration
}

func (b *bench) workFor() time.Duration { return b.steadyFor / 2 }

// together runs the players on one card, and returns the work of each.
func (b *bench) together(ctx context.Context, players ...player) (work []lab.Work, err error) {
	// The card's first figures take two seconds.
	const warmUp = 3 * time.Second
	err = b.withHog(ctx, func(n *rig.Node, hog string) (err error) {
		n.Sim.Card(0).Set(simcard.SlowSamples)
		var jobs []lab.Job
		var labels []string
		for _, p := range players {
			steps, label := fmt.Sprint("work ", p.launches), "step"
			if p.gap > 0 {
				steps, label = fmt.Sprintf("requests %d %dms", p.launches, p.gap.Milliseconds()), "request"
			}
			job, err := lab.Submit(ctx, n, script(p.gpu, "exec %s via proc kernels %s %d stamp ready %s /never", hog, p.how, p.each, steps))
			if err == nil {
				_, err = job.Said(ctx, "ready", 1)
			}
			if err != nil {
				return err
			}
			jobs, labels = append(jobs, job), append(labels, label)
		}
		if err = lab.Sleep(ctx, warmUp); err == nil {
			work, err = lab.Watch(ctx, b.workFor(), jobs, labels...)
		}
		return err
	})
	return work, err
}

func percent(part float64) string { return fmt.Sprintf("%.1f%%", 100*part) }

func (b *bench) quarterOfTheTime(ctx context.Context) (figures []figure, _ error) {
	const bound = `compute = "25%"`
	for _, k := range []kernels{{"plain", 2000, 50 * time.Microsecond}, {"plain", 100, time.Millisecond}, {"graph", 1, 70 * time.Millisecond}} {
		var parts [][]float64
		for _, players := range [][]player{{{bound, k, 0}, {"", k, 0}}, {{"", k, 0}, {"", k, 0}}, {{bound, k, 0}}, {{"", k, 0}}} {
			work, err := b.together(ctx, players...)
			if err != nil {
				return nil, err
			}
			parts = append(parts, []float64{work[0].PartOf(b.workFor(), k.time()), work[len(work)-1].PartOf(b.workFor(), k.time())})
		}
		both := func(p []float64) string { return percent(p[0]) + " and " + percent(p[1]) }
		figures = append(figures, figure{
			fmt.Sprintf(`The card's time of two busy tasks, one with "25%%"; %s`, k), both(parts[0]), "time slicing: " + both(parts[1]),
			"25% and 75%, within 5 points", math.Abs(parts[0][0]-0.25) <= 0.05 && math.Abs(parts[0][1]-0.75) <= 0.05,
		}, figure{"The first of them alone", percent(parts[2][0]), "no bound: " + percent(parts[3][0]), "full speed", parts[2][0] >= parts[3][0]-0.02})
	}
	return figures, nil
}

func (b *bench) gaps(ctx context.Context) (figures []figure, _ error) {
	short, trainer := kernels{"copy", 40, 500 * time.Microsecond}, kernels{"plain", 50, time.Millisecond}
	for _, c := range []struct {
		service player
		trainer kernels
	}{
		{player{"", short, 80 * time.Millisecond}, trainer},
		{player{"", kernels{"graph", 30, 10 * time.Millisecond}, 500 * time.Millisecond}, kernels{"graph", 5, 10 * time.Millisecond}},
		{player{"", kernels{"plain", 20, 200 * time.Microsecond}, 40 * time.Millisecond}, kernels{"plain", 500, 100 * time.Microsecond}},
		{player{limiterOff, short, 80 * time.Millisecond}, trainer},
	} {
		var work [3][]lab.Work
		for i, neighbours := range [][]player{nil, {{"", c.trainer, 0}}, {{`compute = "idle"`, c.trainer, 0}}} {
			var err error
			if work[i], err = b.together(ctx, append([]player{c.service}, neighbours...)...); err != nil {
				return nil, err
			}
		}
		alone, sliced, held := work[0][0].Percentile(99), work[1][0].Percentile(99), work[2][0].Percentile(99)
		filled := func(w []lab.Work) float64 {
			return w[1].PartOf(b.workFor(), c.trainer.time()) / (1 - w[0].PartOf(b.workFor(), c.service.time()))
		}
		name := fmt.Sprintf(`A service's 99th percentile beside a busy "idle" task; requests of %s, the task's %s`, c.service.time(), c.trainer)
		if c.service.gpu == limiterOff {
			name += "; the service has no limiter"
		}
		figures = append(figures, figure{
			name, lab.Brief(held).String(), fmt.Sprintf("alone: %s; time slicing: %s", lab.Brief(alone), lab.Brief(sliced)),
			"a quarter of what time slicing adds", held-alone <= (sliced-alone)/4,
		}, figure{"That task's work in the service's gaps", percent(filled(work[2])), "time slicing: " + percent(filled(work[1])), "80%", filled(work[2]) >= 0.8})
	}
	return figures, nil
}
