package devagent

import (
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

const isolatedVariable = "GPUSHARE_TEST_ISOLATED"

// Isolate starts the program afresh with private mounts, in a network namespace
// that holds only loopback. Call it first in TestMain. It returns nil in the
// new program, and also without root, where no client can start anyway.
func Isolate() error {
	if os.Geteuid() != 0 || os.Getenv(isolatedVariable) != "" {
		return nil
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	// The namespaces are this thread's alone, until exec makes it the whole process.
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNET | unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("making namespaces: %w", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("making mounts private: %w", err)
	}
	if err := raiseLoopback(); err != nil {
		return fmt.Errorf("bringing loopback up: %w", err)
	}
	return os.NewSyscallError("exec", unix.Exec(self, os.Args, append(os.Environ(), isolatedVariable+"=1")))
}

func raiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(socket) }()
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
}
