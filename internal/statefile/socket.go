package statefile

import (
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// Dial connects to the socket with this name in the folder.
func Dial(dir, name string) (*net.UnixConn, error) {
	return atSocket(dir, name, func(address *net.UnixAddr) (*net.UnixConn, error) { return net.DialUnix("unix", nil, address) })
}

// Listen makes a socket with this name and mode in the folder. Closing the listener leaves the socket's file.
func Listen(network, dir, name string, mode os.FileMode) (*net.UnixListener, error) {
	return atSocket(dir, name, func(address *net.UnixAddr) (*net.UnixListener, error) {
		listener, err := net.ListenUnix(network, address)
		if err != nil {
			return nil, err
		}
		listener.SetUnlinkOnClose(false)
		if err := os.Chmod(address.Name, mode); err != nil {
			_ = listener.Close()
			return nil, err
		}
		return listener, nil
	})
}

// atSocket reaches the socket through its open folder, because an address holds only 107 bytes of path.
func atSocket[T any](dir, name string, use func(*net.UnixAddr) (*T, error)) (*T, error) {
	folder, err := os.OpenFile(dir, pathOnly|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = folder.Close() }()
	return use(&net.UnixAddr{Name: fmt.Sprintf("/proc/self/fd/%d/%s", folder.Fd(), name)})
}
