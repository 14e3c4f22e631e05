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
)

const (
	// flushWithin is how long Nomad's collector has to write the last of an ended task's output.
	flushWithin = 5 * time.Second
	// hurryFor is how long the node itself is asked whether the task has ended. It tells the servers only once a second.
	hurryFor = 10 * time.Second
	// nodeAway is how long the node of an ended allocation may fail to answer while the servers do.
	nodeAway = 5 * time.Minute
)

// collected matches Nomad's errors for an allocation that its node or the servers have removed.
var collected = regexp.MustCompile(`(?i)unknown allocation|not found on client|alloc not found`)

var errOutputLost = errors.New("some of the output is missing, as Nomad has removed it or lost it. Read it sooner, or have the program write it to a volume")

// Follow copies the program's output until it has ended, and returns its exit code.
// An error means that there is no such code, or that output is missing. After the context has ended, Follow can be called again.
func (s *Session) Follow(ctx context.Context) (code int, _ error) {
	var (
		// end is nil until the task has ended.
		end      *control.End
		deadline time.Time
	)
	short := func() bool { return s.streams[0].copied < end.LogBytes[0] || s.streams[1].copied < end.LogBytes[1] }
	lost := func() bool { return s.streams[0].lost || s.streams[1].lost }
	step := func() (done, busy bool, err error) {
		if s.ended() && s.task().StartedAt.IsZero() {
			return true, false, nil
		}
		if end == nil {
			if end, err = s.readEnd(ctx); err != nil {
				return false, false, err
			}
			deadline = time.Now().Add(flushWithin)
		}
		if busy, err = s.copyLogs(ctx); busy {
			deadline = time.Now().Add(flushWithin)
		}
		return end != nil && (!short() || !busy && (lost() || time.Now().After(deadline))), busy, err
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
	switch {
	case err != nil:
		return 0, err
	case s.ended():
		code, err = s.exit()
	default:
		// Nomad hands the devices on as soon as the job is stopped. If that fails, it does so within a second.
		code = end.ExitCode
		_ = s.Stop()
	}
	if err == nil && (gone || lost() || end != nil && short()) {
		err = errOutputLost
	}
	return code, err
}

// readEnd returns nil until the servers know of the end, or the node has one that needs no words.
func (s *Session) readEnd(ctx context.Context) (*control.End, error) {
	if !s.ended() && time.Since(s.submitted) > hurryFor {
		return nil, nil
	}
	r, err := s.report(ctx)
	switch end := r.Now.End; {
	case err != nil:
		return nil, err
	case s.ended():
		return cmp.Or(end, new(control.End)), nil
	case end != nil && !end.Stopped && r.Now.Reason == nil && r.Verdicts == 0:
		return end, nil
	}
	return nil, nil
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
