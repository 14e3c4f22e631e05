package control

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"syscall"

	"github.com/gpushare/gpushare/internal/statefile"
	"github.com/gpushare/gpushare/internal/usage"
)

// Why a Client could not reach the driver.
var (
	ErrNotRunning = errors.New("no driver is running")
	ErrPermission = errors.New("only root may talk to the driver")
)

// Client calls the driver whose state is in StateDir.
type Client struct {
	StateDir string
}

// Status returns a snapshot of the node.
func (c Client) Status() (Status, error) {
	res, err := c.call(request{Op: opStatus})
	return res.Status, err
}

// Usage sums up the node's runs.
func (c Client) Usage(q usage.Query) (usage.Report, error) {
	op := opUsage
	if !q.From.IsZero() || !q.Until.IsZero() {
		op = opUsageByDate
	}
	res, err := c.call(request{Op: op, Usage: q})
	return res.Usage, err
}

// SetRunsPerCard calls the Driver's method of that name.
func (c Client) SetRunsPerCard(pool string, runs int) error {
	_, err := c.call(request{Op: opSetRunsPerCard, Pool: pool, Runs: runs})
	return err
}

// SetDrained calls the Driver's method of that name.
func (c Client) SetDrained(card string, drained bool) error {
	_, err := c.call(request{Op: opSetDrained, Card: card, Drained: drained})
	return err
}

// Release calls the Driver's method of that name.
func (c Client) Release(card string) error {
	_, err := c.call(request{Op: opRelease, Card: card})
	return err
}

// Sleep calls the Driver's method of that name.
func (c Client) Sleep(job string) ([]Task, error) {
	res, err := c.call(request{Op: opSleep, Job: job})
	return res.Tasks, err
}

// MakeRoom calls the Driver's method of that name.
func (c Client) MakeRoom(token string) error {
	_, err := c.call(request{Op: opMakeRoom, Token: token})
	return err
}

// PID asks the kernel who serves the socket. Any user can give a process the driver's name.
func (c Client) PID() (int, error) {
	conn, err := c.dial()
	if err != nil {
		return 0, err
	}
	defer func() { _ = conn.Close() }()
	peer, err := peerOf(conn)
	return int(peer.Pid), err
}

func (c Client) call(req request) (response, error) {
	conn, err := c.dial()
	switch {
	case errors.Is(err, fs.ErrPermission):
		return response{}, fmt.Errorf("permission denied in %s: %w; run this with sudo", c.StateDir, ErrPermission)
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return response{}, fmt.Errorf("%w with state_dir %s: start the Nomad agent, or name its state_dir with -state-dir. "+
			"If that disk is full or read-only, `nomad node status -self -verbose` says so", ErrNotRunning, c.StateDir)
	case err != nil:
		return response{}, fmt.Errorf("cannot reach the driver in %s: %w", c.StateDir, err)
	}
	defer func() { _ = conn.Close() }()

	res, err := exchange(conn, req)
	if err != nil {
		return response{}, fmt.Errorf("the driver in %s did not answer (%w): see the Nomad agent's log", c.StateDir, err)
	}
	if res.Error != "" {
		return response{}, errors.New(res.Error)
	}
	return res, nil
}

func (c Client) dial() (*net.UnixConn, error) { return statefile.Dial(c.StateDir, socketName) }

func exchange(conn net.Conn, req request) (res response, err error) {
	if err := conn.SetDeadline(req.deadline()); err != nil {
		return res, err
	}
	if err := json.NewEncoder(conn).Encode(req); err != nil {
		return res, err
	}
	err = json.NewDecoder(conn).Decode(&res)
	return res, err
}
