package node

import (
	"errors"
	"time"

	"github.com/gpushare/gpushare/internal/gpu"
)

// List is three calls, so the card can change and the driver can die between them.
func (c fakeCards) List(uuid string, _ bool) (l gpu.Listing, err error) {
	if l.Before, err = c.Used(uuid); err != nil {
		return l, err
	}
	if l.Processes, err = c.Processes(uuid); err != nil {
		return l, err
	}
	l.After, err = c.Used(uuid)
	return l, err
}

func (fakeCards) Activity(string) (gpu.Activity, error) { return nil, errors.ErrUnsupported }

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
