package sandbox

import (
	"fmt"
	"runtime"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// closedCalls need no capability, or none on some kernels, and have a record of
// kernel bugs or reach state that namespaces do not separate. Calls that need
// a capability fail anyway: the task has none, and can gain none without a
// user namespace.
var closedCalls = []uint32{
	unix.SYS_ADD_KEY, unix.SYS_KEYCTL, unix.SYS_REQUEST_KEY,
	unix.SYS_BPF, unix.SYS_PERF_EVENT_OPEN, unix.SYS_USERFAULTFD, unix.SYS_SYSLOG, unix.SYS_FANOTIFY_INIT,
	unix.SYS_IO_URING_SETUP, unix.SYS_IO_URING_ENTER, unix.SYS_IO_URING_REGISTER,
	unix.SYS_SETNS, unix.SYS_OPEN_BY_HANDLE_AT, unix.SYS_KEXEC_LOAD, unix.SYS_KEXEC_FILE_LOAD,
	unix.SYS_INIT_MODULE, unix.SYS_FINIT_MODULE, unix.SYS_DELETE_MODULE,
}

// openFamilies are the kinds of socket that a task may make. Asking for any other
// can load a seldom used kernel module, or reach past the network namespace.
var openFamilies = []uint32{unix.AF_UNIX, unix.AF_INET, unix.AF_INET6, unix.AF_NETLINK}

// Offsets in the kernel's struct seccomp_data, on a little-endian machine.
const (
	callOffset     = 0
	archOffset     = 4
	firstArgOffset = 16
)

// x32Calls start at this number, and would slip past the checks below.
const x32Calls = 0x40000000

func seccompProgram() []bpf.Instruction {
	arch := uint32(unix.AUDIT_ARCH_X86_64)
	if runtime.GOARCH == "arm64" {
		arch = unix.AUDIT_ARCH_AARCH64
	}
	var program []bpf.Instruction
	load := func(offset uint32) { program = append(program, bpf.LoadAbsolute{Off: offset, Size: 4}) }
	answerIf := func(test bpf.JumpTest, value, answer uint32) {
		program = append(program, bpf.JumpIf{Cond: test, Val: value, SkipFalse: 1}, bpf.RetConstant{Val: answer})
	}
	const (
		allow   = unix.SECCOMP_RET_ALLOW
		refuse  = unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)
		unknown = unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)
	)

	load(archOffset)
	answerIf(bpf.JumpNotEqual, arch, unknown)
	load(callOffset)
	answerIf(bpf.JumpGreaterOrEqual, x32Calls, unknown)
	// clone3 keeps its flags where a filter cannot look. C libraries fall back to clone.
	answerIf(bpf.JumpEqual, unix.SYS_CLONE3, unknown)
	for _, call := range closedCalls {
		answerIf(bpf.JumpEqual, call, refuse)
	}
	// forCalls decides these calls by their first argument, and leaves the others' number loaded.
	forCalls := func(first, second uint32, decide func()) {
		start := len(program)
		program = append(program, bpf.JumpIf{Cond: bpf.JumpEqual, Val: first, SkipTrue: 1}, nil)
		load(firstArgOffset)
		decide()
		program[start+1] = bpf.JumpIf{Cond: bpf.JumpEqual, Val: second, SkipFalse: uint8(len(program) - start - 2)}
	}
	answer := func(value uint32) { program = append(program, bpf.RetConstant{Val: value}) }
	forCalls(unix.SYS_CLONE, unix.SYS_UNSHARE, func() {
		answerIf(bpf.JumpBitsSet, unix.CLONE_NEWUSER, refuse)
		answer(allow)
	})
	forCalls(unix.SYS_SOCKET, unix.SYS_SOCKETPAIR, func() {
		for _, family := range openFamilies {
			answerIf(bpf.JumpEqual, family, allow)
		}
		answer(refuse)
	})
	answer(allow)
	return program
}

// installSeccomp filters this process and all that it becomes. libcontainer's
// own filter would need libseccomp on every machine that builds or runs this.
func installSeccomp() error {
	raw, err := bpf.Assemble(seccompProgram())
	if err != nil {
		return err
	}
	filter := make([]unix.SockFilter, len(raw))
	for i, r := range raw {
		filter[i] = unix.SockFilter{Code: r.Op, Jt: r.Jt, Jf: r.Jf, K: r.K}
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	// Without SPEC_ALLOW, kernels before 5.16 slow the task down with a speculation defence.
	const flags = unix.SECCOMP_FILTER_FLAG_TSYNC | unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH | unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return fmt.Errorf("installing the seccomp filter: %w", errno)
	}
	return nil
}
