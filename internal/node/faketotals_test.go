package node

import (
	"time"

	"github.com/gpushare/gpushare/internal/gpu"
)

// fakeWatch is one process's watch of a card's total.
type fakeWatch struct {
	by   *process
	band gpu.Band
	news chan struct{}
}

// WatchTotal stands for the loop in C, whose readings are no calls of the process.
func (c fakeCards) WatchTotal(uuid string, band gpu.Band) <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	card := c.card(uuid)
	if c.ctx.Err() != nil {
		return nil
	}
	if w := card.watch; w != nil && w.by == c.process && w.band == band {
		return w.news
	}
	w := &fakeWatch{c.process, band, make(chan struct{})}
	card.watch = w
	go func() {
		defer close(w.news)
		for ok := true; ok; ok = w.holds(card) {
			time.Sleep(time.Until(time.Now().Truncate(band.Every).Add(band.Every)))
		}
	}()
	return w.news
}

func (w *fakeWatch) holds(card *fakeCard) bool {
	w.by.mu.Lock()
	defer w.by.mu.Unlock()
	if used := card.used(); card.watch == w && (used < w.band.Low || used > w.band.High || card.err != nil || w.by.ctx.Err() != nil) {
		card.watch = nil
	}
	return card.watch == w
}
