package control

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/gpushare/gpushare/internal/statefile"
)

// maxRequest is far above any pool's name or card's UUID.
const maxRequest = 64 << 10

type server struct {
	driver   Driver
	dir      string
	listener *net.UnixListener
}

// Serve answers the command line on a socket in stateDir until it is closed.
// It replaces the socket of a dead driver, and refuses to replace a live one's.
func Serve(stateDir string, d Driver) (io.Closer, error) {
	if err := os.MkdirAll(stateDir, 0o700); err != nil {
		return nil, fmt.Errorf("control socket: %w", err)
	}
	listener, err := listen(stateDir)
	if err != nil {
		return nil, fmt.Errorf("control socket in %s: %w", stateDir, err)
	}
	s := &server{driver: d, dir: stateDir, listener: listener}
	go s.accept()
	return s, nil
}

func listen(dir string) (*net.UnixListener, error) {
	if conn, err := statefile.Dial(dir, socketName); err == nil {
		_ = conn.Close()
		return nil, errors.New("another driver is serving it: give each Nomad agent its own state_dir")
	}
	if err := os.Remove(filepath.Join(dir, socketName)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return statefile.Listen("unix", dir, socketName, 0o600)
}

// Close removes the socket. Requests already accepted are still answered.
func (s *server) Close() error {
	_ = os.Remove(filepath.Join(s.dir, socketName)) // the next driver replaces a socket that stays
	return s.listener.Close()
}

func (s *server) accept() {
	for {
		conn, err := s.listener.AcceptUnix()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			time.Sleep(100 * time.Millisecond) // out of descriptors, which passes
		default:
			go s.handle(conn)
		}
	}
}

// handle drops its errors: they mean that the client is gone.
func (s *server) handle(conn *net.UnixConn) {
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(timeout))
	var req request
	if err := json.NewDecoder(io.LimitReader(conn, maxRequest)).Decode(&req); err != nil {
		_ = json.NewEncoder(conn).Encode(response{Error: "unreadable request: " + err.Error()})
		return
	}
	_ = conn.SetDeadline(req.deadline())
	res := response{Error: ErrPermission.Error()}
	if trusted(conn) {
		res = s.answer(req)
	}
	_ = json.NewEncoder(conn).Encode(res)
}

// trusted covers the moment between making the socket and setting its mode.
func trusted(conn *net.UnixConn) bool {
	peer, err := peerOf(conn)
	return err == nil && (peer.Uid == 0 || int(peer.Uid) == os.Geteuid())
}

func (s *server) answer(req request) response {
	var (
		res response
		err error
	)
	switch req.Op {
	case opStatus:
		res.Status = s.driver.Status()
	case opUsage, opUsageByDate:
		res.Usage, err = s.driver.Usage(req.Usage)
	case opSetRunsPerCard:
		err = s.driver.SetRunsPerCard(req.Pool, req.Runs)
	case opSetDrained:
		err = s.driver.SetDrained(req.Card, req.Drained)
	case opRelease:
		err = s.driver.Release(req.Card)
	case opSleep:
		res.Tasks, err = s.driver.Sleep(req.Job)
	case opMakeRoom:
		s.driver.MakeRoom(req.Token)
	default:
		err = fmt.Errorf("the running driver does not know %q: restart the Nomad agent to load the installed version", req.Op)
	}
	if err != nil {
		return response{Error: err.Error()}
	}
	return res
}
