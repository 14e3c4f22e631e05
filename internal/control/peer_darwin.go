package control

import (
	"errors"
	"net"
)

// peerOf has no answer on macOS, where no driver runs.
func peerOf(*net.UnixConn) (peer struct{ Pid, Uid int }, err error) { //nolint:revive // the names of unix.Ucred
	return peer, errors.ErrUnsupported
}
