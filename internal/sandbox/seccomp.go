package sandbox

import (
	"fmt"
	"runtime"
	"slices"
	"unsafe"

	seccomp "github.com/elastic/go-seccomp-bpf"
	"github.com/elastic/go-seccomp-bpf/arch"
	docker "github.com/moby/profiles/seccomp"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// listedCapabilities choose the parts of Docker's list that are open. The task
// gets none of them, so the kernel still refuses whatever really needs one.
var listedCapabilities = []string{
	// libcontainer and NVIDIA's hooks make the container's mounts with the filter already in place.
	"CAP_SYS_ADMIN", "CAP_SYS_CHROOT",
	// CUDA, NCCL and libnuma place memory with get_mempolicy, set_mempolicy and mbind.
	"CAP_SYS_NICE",
	// PyTorch passes GPU memory between processes with pidfd_getfd.
	"CAP_SYS_PTRACE",
}

// extraCalls are open, though Docker's list lacks them or limits their arguments.
var extraCalls = []string{
	"pivot_root",                  // libcontainer
	"move_pages", "migrate_pages", // libnuma
	"personality", // debuggers and sanitizers turn address randomisation off
	"fstatat",     // the assembler's name on arm64 for Docker's newfstatat
}

// refusedCalls fail with EPERM, whatever Docker's list says. They have a record
// of kernel bugs, or reach state that namespaces do not separate.
var refusedCalls = []string{
	"add_key", "keyctl", "request_key", "bpf", "perf_event_open", "userfaultfd", "syslog", "fanotify_init",
	"io_uring_setup", "io_uring_enter", "io_uring_register", "setns", "open_by_handle_at",
	"kexec_load", "kexec_file_load", "init_module", "finit_module", "delete_module",
}

// openFamilies are the kinds of socket that a task may make. Asking for any other
// can load a seldom used kernel module, or reach past the network namespace.
var openFamilies = []uint32{unix.AF_UNIX, unix.AF_INET, unix.AF_INET6, unix.AF_NETLINK}

const (
	refuse = seccomp.ActionErrno | seccomp.Action(unix.EPERM)
	// unknown is an old kernel's answer, on which C libraries fall back to an older call.
	unknown = seccomp.ActionErrno | seccomp.Action(unix.ENOSYS)
)

// openCalls names the calls that the filter allows, unless one of our own rules decides first.
func openCalls() ([]string, error) {
	profile, err := docker.GetDefaultProfile(&specs.Spec{Process: &specs.Process{
		Capabilities: &specs.LinuxCapabilities{Bounding: listedCapabilities},
	}})
	if err != nil {
		return nil, err
	}
	names := slices.Clone(extraCalls)
	for _, rule := range profile.Syscalls {
		if rule.Action == specs.ActAllow && len(rule.Args) == 0 {
			names = append(names, rule.Names...)
		}
	}
	return names, nil
}

// seccompProgram uses the assembler's Program and not its Policy, which cannot
// answer ENOSYS by default, and takes an argument that failed a test for the call's number.
func seccompProgram(cpu *arch.Info) ([]bpf.Instruction, error) {
	open, err := openCalls()
	if err != nil {
		return nil, err
	}
	p := seccomp.NewProgram()
	// rule decides the named calls, and passes all others to the next rule. decide must end in an answer.
	rule := func(names []string, decide func()) {
		matched, next := p.NewLabel(), p.NewLabel()
		// Docker's list has the calls of every architecture.
		names = slices.DeleteFunc(slices.Clone(names), func(name string) bool { _, known := cpu.SyscallNames[name]; return !known })
		for i, name := range names {
			seccomp.SyscallWithConditions{Num: uint32(cpu.SyscallNames[name])}.Assemble(&p, i < len(names)-1, matched, next)
		}
		p.SetLabel(matched)
		decide()
		p.SetLabel(next)
	}
	byFirstArgument := func(test bpf.JumpTest, values []uint32, ifAny, ifNone seccomp.Action) {
		found := p.NewLabel()
		p.LdLo(0)
		for _, value := range values {
			p.JmpIfTrue(test, value, found)
		}
		p.Ret(ifNone)
		p.SetLabel(found)
		p.Ret(ifAny)
	}

	rule(refusedCalls, func() { p.Ret(refuse) })
	// clone3 keeps its flags where a filter cannot look.
	rule([]string{"clone3"}, func() { p.Ret(unknown) })
	// In a user namespace of its own, a task would have every capability.
	rule([]string{"clone", "unshare"}, func() { byFirstArgument(bpf.JumpBitsSet, []uint32{unix.CLONE_NEWUSER}, refuse, seccomp.ActionAllow) })
	rule([]string{"socket", "socketpair"}, func() { byFirstArgument(bpf.JumpEqual, openFamilies, seccomp.ActionAllow, refuse) })
	rule(open, func() { p.Ret(seccomp.ActionAllow) })
	p.Ret(unknown)
	rules, err := p.Assemble()

	// A 32-bit program numbers its calls differently, so it gets none.
	const callOffset, archOffset = 0, 4 // in the kernel's struct seccomp_data
	return append([]bpf.Instruction{
		bpf.LoadAbsolute{Off: archOffset, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: uint32(cpu.ID), SkipTrue: 1},
		bpf.RetConstant{Val: uint32(unknown)},
		bpf.LoadAbsolute{Off: callOffset, Size: 4},
	}, rules...), err
}

// installSeccomp filters this process and all that it becomes. libcontainer's
// own filter would need libseccomp on every machine that builds or runs this.
func installSeccomp() error {
	cpu, err := arch.GetInfo(runtime.GOARCH)
	if err != nil {
		return err
	}
	instructions, err := seccompProgram(cpu)
	if err != nil {
		return err
	}
	raw, err := bpf.Assemble(instructions)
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
