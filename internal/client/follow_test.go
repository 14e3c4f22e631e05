package client

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/cluster"
	"github.com/gpushare/gpushare/internal/control"
)

// followed is one allocation in a Nomad that takes a turn of its story before each look.
type followed struct {
	mu    sync.Mutex
	story []func(*followed)
	alloc api.AllocationListStub
	task  api.TaskState
	now   control.Now
	// flushed is the start of what the program wrote: as much as is in Nomad's log file.
	wrote, flushed string
	collected      bool
	// releasedWhile has the task's state at each release.
	releasedWhile []control.State
}

func (f *followed) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	f.mu.Lock()
	defer f.mu.Unlock()
	var reply any
	switch path := r.URL.Path; {
	case strings.HasSuffix(path, "/allocations"):
		if len(f.story) > 0 {
			f.story[0](f)
			f.story = f.story[1:]
		}
		reply = []api.AllocationListStub{f.alloc}
	case f.collected:
		http.Error(w, "state for allocation a not found on client", http.StatusNotFound)
		return
	case strings.Contains(path, "/readat/"):
		reply = report{Now: f.now}
	case strings.Contains(path, "/ls/"):
		reply = []api.AllocFileInfo{{Name: taskName + ".stdout.0", Size: int64(len(f.flushed))}}
	case strings.Contains(path, "/stream/"):
		offset, _ := strconv.Atoi(r.URL.Query().Get("offset"))
		reply = api.StreamFrame{Data: []byte(f.flushed[offset:])}
	case strings.HasSuffix(path, "/signal"):
		f.releasedWhile = append(f.releasedWhile, f.now.State)
	}
	_ = json.NewEncoder(w).Encode(reply)
}

func (f *followed) prints(text string) { f.wrote += text; f.flushed = f.wrote }

func (f *followed) ends(stopped bool) {
	f.now = control.Now{State: control.Ended, Time: time.Now(), End: &control.End{Stopped: stopped, LogBytes: [2]int64{int64(len(f.wrote))}}}
}

func (f *followed) restarts() {
	f.task.LastRestart, f.now = time.Now(), control.Now{State: control.Running}
}

func (f *followed) completes() {
	f.alloc.ClientStatus, f.task.Events = api.AllocClientStatusComplete, []*api.TaskEvent{{Type: api.TaskTerminated}}
}

type unheard struct{}

func (unheard) Say(string)    {}
func (unheard) Status(string) {}

func (f *followed) follow(t *testing.T, stdout io.Writer, story ...func(*followed)) error {
	f.story, f.task.StartedAt, f.now.State = story, time.Now(), control.Running
	f.alloc = api.AllocationListStub{ID: "a", DesiredStatus: api.AllocDesiredStatusRun, TaskStates: map[string]*api.TaskState{taskName: &f.task}}
	server := httptest.NewServer(f)
	defer server.Close()
	t.Setenv("NOMAD_ADDR", server.URL)
	n, err := cluster.Connect()
	must.NoError(t, err)
	s := &Session{Job: &Job{ID: "j"}, nomad: n, ui: unheard{}, running: true, submitted: time.Now(), streams: []stream{{name: "stdout", to: stdout}, {name: "stderr", to: io.Discard}}}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	_, err = s.Follow(ctx)
	return err
}

func nothing(*followed) {}

func TestOutputThatIsFlushedLateIsAwaitedAfterARestartThatWasNotSeen(t *testing.T) {
	var out strings.Builder
	must.NoError(t, new(followed).follow(t, &out,
		func(f *followed) { f.prints("the first start\n") },
		func(f *followed) { f.restarts(); f.wrote += "result\n"; f.ends(false) },
		nothing,
		func(f *followed) { f.prints("") },
	))
	must.Eq(t, "the first start\nresult\n", out.String())
}

func TestAStartThatWasCollectedUnseenIsMissed(t *testing.T) {
	f := new(followed)
	must.ErrorIs(t, f.follow(t, io.Discard,
		func(f *followed) { f.prints("one\n"); f.ends(true) },
		nothing,
		func(f *followed) { f.restarts(); f.prints("two\n"); f.completes(); f.collected = true },
	), ErrOutputLost)
	must.Eq(t, []control.State{control.Ended}, f.releasedWhile)
}

func TestAStopByAnotherDoesNotHideMissingOutput(t *testing.T) {
	err := new(followed).follow(t, io.Discard, nothing, func(f *followed) {
		f.prints("saved\n")
		f.completes()
		f.alloc.DesiredStatus, f.alloc.DesiredDescription, f.collected = api.AllocDesiredStatusStop, "a drain", true
	})
	must.ErrorIs(t, err, ErrOutputLost)
	must.ErrorContains(t, err, "Nomad stopped the job: a drain")
}

// slowReader takes so long that the task stops lingering, and Nomad starts it again.
type slowReader struct{ *followed }

func (r slowReader) Write(data []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.restarts()
	return len(data), nil
}

func TestASlowReaderDoesNotReleaseTheNextStart(t *testing.T) {
	f := new(followed)
	must.NoError(t, f.follow(t, slowReader{f},
		func(f *followed) { f.prints("one\n"); f.ends(true) },
		nothing,
		func(f *followed) { f.ends(false) },
	))
	must.Eq(t, []control.State{control.Ended}, f.releasedWhile)
}
