package sandbox

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// protocol is the version of what follows, and of the types in launch.go.
//
// A connection carries one request: a byte that holds the version and brings
// any file descriptors along, then JSON. The answer is one reply, or for
// "watch" a Status at every change.
const protocol = 1

const (
	socketName = "supervisor.sock"
	logName    = "supervisor.log"
	statusName = "status.json"
	// runName is the folder on which each attempt mounts its tmpfs.
	runName = "run"
	// openRunDir takes its place under a user namespace, whose root cannot enter state_dir.
	// It stays empty on the host, as each attempt has mounts of its own.
	openRunDir = "/run/gpushare-sandbox"
)

type request struct {
	Op      string          `json:"op"`
	Memo    json.RawMessage `json:"memo,omitempty"`
	Launch  *Launch         `json:"launch,omitempty"`
	Signal  unix.Signal     `json:"signal,omitempty"`
	Command []string        `json:"command,omitempty"`
	Yield   *Yield          `json:"yield,omitempty"`
	Service *Service        `json:"service,omitempty"`
	// Stop is true if the signal is that of a stop. An old supervisor ignores it.
	Stop bool `json:"stop,omitempty"`
	// Use is true of an exec that counts as a service's request.
	Use bool `json:"use,omitempty"`
}

const (
	opWatch     = "watch"
	opRemember  = "remember"
	opLaunch    = "launch"
	opSignal    = "signal"
	opExec      = "exec"
	opCloseLogs = "close-logs"
	// Only keys that an old supervisor's task cannot have lead to these.
	opYield   = "yield"
	opServe   = "serve"
	opRestore = "restore"
	// An old supervisor refuses this one, and goes on with its yield.
	opStay = "stay"
	// The connection then belongs to package limiter.
	opLimiter = "limiter"
)

// ErrNotRunning is the answer to an exec between attempts. Its text is part of the protocol.
var ErrNotRunning = errors.New("the task is not running")

type reply struct {
	Error string `json:"error,omitempty"`
	Exit  *Exit  `json:"exit,omitempty"`
}

func replyTo(err error) reply {
	if err != nil {
		return reply{Error: err.Error()}
	}
	return reply{}
}

func (r reply) err() error {
	switch r.Error {
	case "":
		return nil
	case ErrNotRunning.Error():
		return ErrNotRunning
	}
	return errors.New(r.Error)
}

func writeRequest(conn *net.UnixConn, r request, files []*os.File) error {
	var rights []byte
	if len(files) > 0 {
		fds := make([]int, len(files))
		for i, f := range files {
			fds[i] = int(f.Fd())
		}
		rights = unix.UnixRights(fds...)
	}
	if _, _, err := conn.WriteMsgUnix([]byte{protocol}, rights, nil); err != nil {
		return err
	}
	// No newline follows, so that the next thing the supervisor reads is the hang-up.
	text, err := json.Marshal(r)
	if err == nil {
		_, err = conn.Write(text)
	}
	return err
}

func readRequest(conn *net.UnixConn) (r request, files []*os.File, err error) {
	version, control := make([]byte, 1), make([]byte, unix.CmsgSpace(3*4))
	_, n, _, _, err := conn.ReadMsgUnix(version, control)
	if err != nil {
		return r, nil, err
	}
	for _, fd := range passedIn(control[:n]) {
		files = append(files, os.NewFile(uintptr(fd), "passed"))
	}
	if version[0] != protocol {
		return r, files, fmt.Errorf("this supervisor speaks protocol %d, not %d", protocol, version[0])
	}
	return r, files, json.NewDecoder(conn).Decode(&r)
}

// passedIn returns the descriptors in a message's control data.
func passedIn(control []byte) (fds []int) {
	messages, _ := unix.ParseSocketControlMessage(control) // the kernel wrote them
	for _, m := range messages {
		more, _ := unix.ParseUnixRights(&m) // other kinds of message carry no files
		fds = append(fds, more...)
	}
	return fds
}

func closeAll(files ...*os.File) {
	for _, f := range files {
		_ = f.Close()
	}
}
