package control

import (
	"errors"
	"net"

	"golang.org/x/sys/unix"
)

// peerOf is the process at the other end.
func peerOf(conn *net.UnixConn) (peer unix.Ucred, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return peer, err
	}
	var found *unix.Ucred
	closed := raw.Control(func(fd uintptr) { found, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err = errors.Join(closed, err); err != nil {
		return peer, err
	}
	return *found, nil
}
