package sandbox

import (
	"errors"
	"os"

	"github.com/opencontainers/runc/libcontainer/configs"
	"golang.org/x/sys/unix"
)

// liftMemlock lets the task lock as much memory as it has RAM, which NCCL needs
// over InfiniBand. It lifts the supervisor's own limit, which the task inherits:
// a limit given to libcontainer would fail the start where it is refused.
func (l Limits) liftMemlock() error {
	var now unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &now); err != nil {
		return os.NewSyscallError("getrlimit", err)
	}
	want := max(now.Cur, uint64(max(l.Memory, l.MemoryLow).Bytes()))
	err := unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: want, Max: max(want, now.Max)})
	if errors.Is(err, unix.EPERM) { // even root may lack the right, as in a container
		err = unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: now.Max, Max: now.Max})
	}
	return os.NewSyscallError("setrlimit", err)
}

// allowedUlimits cuts each down to the supervisor's own hard limit, which a job must not pass.
func allowedUlimits(asked []Ulimit) (allowed []configs.Rlimit) {
	for _, u := range asked {
		var own unix.Rlimit
		_ = unix.Getrlimit(u.Resource, &own) // an unknown resource then fails the start
		allowed = append(allowed, configs.Rlimit{Type: u.Resource, Soft: min(u.Soft, own.Max), Hard: min(u.Hard, own.Max)})
	}
	return allowed
}
