package node

import (
	"context"
	"sync/atomic"

	"github.com/hashicorp/go-hclog"
)

// queuedLines holds a verdict for each task of a full queue.
const queuedLines = 4096

// logQueue keeps a log that blocks, as it does while the agent is frozen, from holding up samples, stops and admission.
type logQueue struct {
	lines   chan func(hclog.Logger)
	dropped atomic.Int64
}

// neverBlocking passes lines on in order. It drops those that find the queue full, and says how many.
func neverBlocking(ctx context.Context, log hclog.Logger) hclog.Logger {
	q := &logQueue{lines: make(chan func(hclog.Logger), queuedLines)}
	go func() {
		for ctx.Err() == nil || len(q.lines) > 0 {
			select {
			case write := <-q.lines:
				write(log)
			case <-ctx.Done():
			}
			if dropped := q.dropped.Swap(0); dropped > 0 {
				log.Warn("the log was blocked, and lines were dropped", "lines", dropped)
			}
		}
	}()
	front := hclog.NewInterceptLogger(&hclog.LoggerOptions{Level: hclog.Off})
	front.RegisterSink(q)
	return front
}

// Accept is hclog.SinkAdapter's.
func (q *logQueue) Accept(_ string, level hclog.Level, message string, args ...any) {
	select {
	case q.lines <- func(log hclog.Logger) { log.Log(level, message, args...) }:
	default:
		q.dropped.Add(1)
	}
}
