package usage

import (
	"bytes"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"sync"
	"time"
)

const (
	// AnswerFile is where a job with a `usage` block finds its answer, among its allocation's reports.
	AnswerFile = "usage.gob"
	// Answered is the event that says that the file is there.
	Answered = "Answered"
	// AnswerStart is that file's first line. A gob of a Summary follows.
	AnswerStart = "gpushare usage\n"
	// maxAsking is how many jobs of one namespace may wait for an answer.
	maxAsking = 8
	// maxEntries bounds the rows and the tasks of one answer, and so the driver's memory.
	maxEntries = 250_000
)

// These errors reach any namespace, so they name nothing that is in the store.
var (
	errCrowded     = fmt.Errorf("its namespace already has %d questions about usage waiting here: try again when they are answered", maxAsking)
	errTooManyRows = fmt.Errorf("its answer would have over %d rows: give a shorter window, or -by owner", maxEntries)
	errUnreadable  = errors.New("its usage store cannot be read: `sudo gpushare usage` on the node says why")
)

// Answer sums up the runs of the namespace that asks, or all runs, as the text of AnswerFile. It may wait for its turn.
func (s *Store) Answer(ctx context.Context, q Query, asker string, all bool) ([]byte, error) {
	if asker == "" && !all {
		return nil, errors.New("Nomad did not say which namespace asks")
	}
	done, err := s.turns.take(ctx, asker)
	if err != nil {
		return nil, err
	}
	defer done()
	summary := NewSummary(q)
	if summary.most = maxEntries; !all {
		summary.Namespace = asker
	}
	switch err := s.fill(summary); {
	case err != nil:
		return nil, errUnreadable
	case summary.overflows(len(summary.Groups)):
		return nil, errTooManyRows
	case summary.NoAdvice:
		summary.Tasks = nil
	}
	text := bytes.NewBufferString(AnswerStart)
	err = gob.NewEncoder(text).Encode(summary)
	return text.Bytes(), err
}

// DecodeAnswer reads what Answer wrote.
func DecodeAnswer(text []byte) (*Summary, error) {
	s := new(Summary)
	return s, gob.NewDecoder(bytes.NewReader(bytes.TrimPrefix(text, []byte(AnswerStart)))).Decode(s)
}

// turns lets one job at a time have the store read, and then rests for as long as that took. So jobs
// cost at most half a core, and leave the file free for its writer. Namespaces take turns with each other.
type turns struct {
	reading chan struct{}

	mu sync.Mutex
	// lines has one for each namespace that has asked. Only an operator can make a namespace.
	lines map[string]*line
}

// line is one namespace's jobs. Only the first of them waits for the store.
type line struct{ places, first chan struct{} }

func (t *turns) lineOf(namespace string) *line {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.lines[namespace] == nil {
		t.lines[namespace] = &line{make(chan struct{}, maxAsking), make(chan struct{}, 1)}
	}
	return t.lines[namespace]
}

func (t *turns) take(ctx context.Context, namespace string) (done func(), err error) {
	l := t.lineOf(namespace)
	select {
	case l.places <- struct{}{}:
		defer func() { <-l.places }()
	default:
		return nil, errCrowded
	}
	select {
	case l.first <- struct{}{}:
		defer func() { <-l.first }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	select {
	case t.reading <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	began := time.Now()
	return func() { time.AfterFunc(time.Since(began), func() { <-t.reading }) }, nil
}
