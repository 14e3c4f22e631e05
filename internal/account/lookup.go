// Package account looks up the host's accounts, and decides which namespaces may run as them.
// Lookups go through NSS, which may ask a directory server, so each has a deadline.
package account

/*
#include <pwd.h>
#include <stdlib.h>
#include <string.h>

// shell_of returns a string to free, or NULL.
static char *shell_of(const char *name) {
	struct passwd entry, *found = NULL;
	char buffer[1 << 14];
	getpwnam_r(name, &entry, buffer, sizeof buffer, &found);
	return found && found->pw_shell ? strdup(found->pw_shell) : NULL;
}
*/
import "C"

import (
	"errors"
	"fmt"
	"os/user"
	"strconv"
	"sync/atomic"
	"time"
	"unsafe"
)

const (
	answerWithin = 5 * time.Second
	// maxOverdue bounds the threads that a silent directory takes, as a call into NSS cannot be cancelled.
	maxOverdue = 3
)

// ErrNoAnswer may pass by itself.
var ErrNoAnswer = fmt.Errorf("no answer within %s", answerWithin)

// source is something that can hang. Each has its own count, so that a dead file server does not close the directory.
type source struct {
	silence error
	overdue atomic.Int32
}

var (
	directory = &source{silence: fmt.Errorf("the node's accounts gave %w: run the job again, or have the operator check NSS, as with `getent passwd`", ErrNoAnswer)}
	homes     = &source{silence: fmt.Errorf("the node's homes gave %w: run the job again, or have the operator check their file server", ErrNoAnswer)}
)

// inTime gives up on a lookup at the deadline, and at once while several others are overdue.
func inTime[T any](s *source, lookup func() (T, error)) (none T, _ error) {
	if s.overdue.Load() >= maxOverdue {
		return none, s.silence
	}
	var (
		found T
		done  = make(chan error, 1)
	)
	go func() {
		var err error
		found, err = lookup()
		done <- err
	}()
	select {
	case err := <-done:
		return found, err
	case <-time.After(answerWithin):
		s.overdue.Add(1)
		go func() { <-done; s.overdue.Add(-1) }()
		return none, s.silence
	}
}

// NameOf returns the name of the account with this uid, or "" if there is none.
func NameOf(uid int) (string, error) {
	return inTime(directory, func() (string, error) {
		u, err := user.LookupId(strconv.Itoa(uid))
		if err != nil {
			return "", unless[user.UnknownUserIdError](err)
		}
		return u.Username, nil
	})
}

// Unclaimed reports whether an id is nobody's on this host, as a user or as a group.
func Unclaimed(id int) (bool, error) {
	return inTime(directory, func() (bool, error) {
		_, noUser := user.LookupId(strconv.Itoa(id))
		_, noGroup := user.LookupGroupId(strconv.Itoa(id))
		return errors.As(noUser, new(user.UnknownUserIdError)) && errors.As(noGroup, new(user.UnknownGroupIdError)), nil
	})
}

// unless drops an error of type E.
func unless[E error](err error) error {
	if errors.As(err, new(E)) {
		return nil
	}
	return err
}

// entry is an account with the ids of all its groups.
type entry struct {
	*user.User
	groups []string
}

func withGroups(u *user.User, err error) (entry, error) {
	if err != nil {
		return entry{}, err
	}
	groups, err := u.GroupIds()
	return entry{u, groups}, err
}

// shell is not in os/user.
func (e entry) shell() string {
	name := C.CString(e.Username)
	defer C.free(unsafe.Pointer(name))
	shell := C.shell_of(name)
	defer C.free(unsafe.Pointer(shell))
	return C.GoString(shell)
}
