package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/jobspec"
)

const (
	// flushWithin is how long Nomad's collector has to write the last of an ended task's output.
	flushWithin = 5 * time.Second
	// hurryFor is how long a job counts as short. The node is asked at each look whether such a job has ended.
	hurryFor = 10 * time.Second
	// lingerFor is how long an ended job keeps its devices for a client that is slow, or gone.
	lingerFor     = "30s"
	releaseWithin = 2 * time.Second
	// nodeAway is how long the node of an ended allocation may fail to answer while the servers do.
	nodeAway = 5 * time.Minute
)

// collected matches Nomad's errors for an allocation that its node or the servers have removed.
var collected = regexp.MustCompile(`(?i)unknown allocation|not found on client|alloc not found`)

var errOutputLost = errors.New("some of the output is missing, as Nomad has removed it or lost it. Read it sooner, or have the program write it to a volume")

// lingers is true of a job whose node keeps its end from Nomad until we have read the output.
func (j *Job) lingers() bool { return j.Kind != Shell && !j.Detach && !j.Print }

// Follow copies the program's output until it has ended, and returns its exit code.
// An error means that there is no such code, or that output is missing. After the context has ended, Follow can be called again.
func (s *Session) Follow(ctx context.Context) (code int, _ error) {
	whole, err := s.copyToTheEnd(ctx)
	if err != nil {
		return 0, err
	}
	// The servers hear of the end and of the last events up to a second later. A short job does not wait for that, unless it has something to say.
	switch s.Release(); {
	case s.ended():
		code, err = s.exit()
	case s.plainEnd && time.Since(s.submitted) < hurryFor:
		code = s.end.ExitCode
	default:
		if err = s.until(ctx, func() (done, busy bool, err error) { return s.ended(), false, nil }); err == nil {
			code, err = s.exit()
		}
	}
	if err == nil && !whole {
		err = errOutputLost
	}
	return code, err
}

// copyToTheEnd reports whether it has copied all that the program wrote.
func (s *Session) copyToTheEnd(ctx context.Context) (whole bool, _ error) {
	var deadline time.Time
	short := func() bool { return s.streams[0].copied < s.end.LogBytes[0] || s.streams[1].copied < s.end.LogBytes[1] }
	lost := func() bool { return s.streams[0].lost || s.streams[1].lost }
	step := func() (done, busy bool, err error) {
		if s.ended() && s.task().StartedAt.IsZero() {
			return true, false, nil
		}
		if err = s.readEnd(ctx); err != nil {
			return false, false, err
		}
		if busy, err = s.copyLogs(ctx); s.end != nil && (busy || deadline.IsZero()) {
			deadline = time.Now().Add(flushWithin)
		}
		return s.end != nil && (!short() || !busy && (lost() || time.Now().After(deadline))), busy, err
	}
	// An ended allocation's files are gone if its node has collected it, or has not answered for long.
	gone, answered := false, time.Now()
	err := s.until(ctx, func() (done, busy bool, err error) {
		if done, busy, err = step(); err == nil || busy || !s.ended() {
			answered = time.Now()
		}
		if _, unwritten := errors.AsType[writeError](err); err != nil && !unwritten && s.ended() && (collected.MatchString(err.Error()) || time.Since(answered) > nodeAway) {
			gone, done, err = true, true, nil
		}
		return done, busy, err
	})
	return !gone && !lost() && (s.end == nil || !short()), err
}

// readEnd asks the node whether the task has ended, unless that is known.
func (s *Session) readEnd(ctx context.Context) error {
	if s.end != nil || !s.ended() && time.Since(s.submitted) > hurryFor && time.Since(s.endReadAt) < mostPause {
		return nil
	}
	s.endReadAt = time.Now()
	r, err := s.report(ctx)
	if s.end = r.Now.End; err == nil && s.ended() {
		s.end = cmp.Or(s.end, new(control.End))
	}
	s.plainEnd = s.end != nil && s.end.ExitCode >= 0 && !s.end.Stopped && r.Now.Reason == nil && r.Verdicts == 0
	return err
}

// Release tells the node that no more output will be read. If that fails, the node's own wait runs out.
func (s *Session) Release() {
	if !s.lingers() || s.released || s.alloc == nil || s.ended() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), releaseWithin)
	defer cancel()
	s.released = s.nomad.API.Allocations().Signal(&api.Allocation{ID: s.alloc.ID}, new(api.QueryOptions).WithContext(ctx), taskName, jobspec.Release) == nil
}

// rpcPrefix is what Nomad puts before the cause of a refusal.
var rpcPrefix = regexp.MustCompile(`^.*?rpc error: code = \w+ desc = `)

// exit gives the code of an allocation that has ended, and shows the driver's reason for it.
func (s *Session) exit() (int, error) {
	s.ui.Status("")
	if s.lost() {
		return 0, fmt.Errorf("Nomad has lost node %s, and the job with it: run it again", s.alloc.NodeName)
	}
	for _, e := range slices.Backward(s.task().Events) {
		switch {
		case e.Type == api.TaskTerminated && e.ExitCode < 0:
			return 0, errors.New(e.Message)
		case e.Type == api.TaskTerminated && !s.stopped.Load() && s.alloc.DesiredStatus != api.AllocDesiredStatusRun:
			return e.ExitCode, fmt.Errorf("Nomad stopped the job: %s", s.alloc.DesiredDescription)
		case e.Type == api.TaskTerminated:
			if e.Details["oom_killed"] == "true" {
				s.ui.Say(e.Message + " With this command, raise -ram.")
			} else if e.Message != "" {
				s.ui.Say(e.Message)
			}
			return e.ExitCode, nil
		case e.Type == api.TaskDriverFailure, e.Type == api.TaskSetupFailure, e.Type == api.TaskFailedValidation:
			return 0, fmt.Errorf("node %s refused the job: %s", s.alloc.NodeName, rpcPrefix.ReplaceAllString(e.DisplayMessage, ""))
		}
	}
	return 0, fmt.Errorf("the job ended before its program started: see `nomad alloc status %.8s`", s.alloc.ID)
}
