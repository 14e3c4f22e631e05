package sandbox

import (
	"encoding/binary"
	"runtime"
	"slices"
	"strings"
	"testing"

	seccomp "github.com/elastic/go-seccomp-bpf"
	"github.com/elastic/go-seccomp-bpf/arch"
	"github.com/shoenig/test/must"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// emulatedFilter runs the filter in an interpreter, so that any machine can test any architecture's.
type emulatedFilter struct {
	*arch.Info
	t  *testing.T
	vm *bpf.VM
}

func onEachArchitecture(t *testing.T, test func(*testing.T, emulatedFilter)) {
	for _, cpu := range []*arch.Info{arch.X86_64, arch.AARCH64} {
		t.Run(cpu.Name, func(t *testing.T) {
			program, err := seccompProgram(cpu)
			must.NoError(t, err)
			vm, err := bpf.NewVM(program)
			must.NoError(t, err)
			test(t, emulatedFilter{cpu, t, vm})
		})
	}
}

func (f emulatedFilter) answer(cpu *arch.Info, call int, firstArgument uint32) seccomp.Action {
	// This is struct seccomp_data, but the interpreter reads each word as big-endian.
	data, err := binary.Append(nil, binary.BigEndian, [16]uint32{0: uint32(call), 1: uint32(cpu.ID), 4: firstArgument})
	must.NoError(f.t, err)
	answer, err := f.vm.Run(data)
	must.NoError(f.t, err)
	return seccomp.Action(answer)
}

// A newer list or assembler that opens or closes a call fails here, so that someone decides.
func TestSeccompClosesExactlyTheseCalls(t *testing.T) {
	const (
		refused = `add_key bpf delete_module fanotify_init finit_module init_module io_uring_enter io_uring_register io_uring_setup
			kexec_file_load kexec_load keyctl open_by_handle_at perf_event_open request_key setns syslog userfaultfd`
		unlisted    = "acct clock_settime clone3 nfsservctl open_tree_attr reboot settimeofday swapoff swapon vhangup "
		unlistedX86 = "_sysctl afs_syscall create_module get_kernel_syms getpmsg ioperm iopl putpmsg query_module security sysfs tuxcall uselib ustat vserver"
		// The assembler's table has these, though no arm64 kernel does.
		unlistedARM = "arch_specific_syscall clock_settime64"
	)
	onEachArchitecture(t, func(t *testing.T, f emulatedFilter) {
		calls := map[seccomp.Action][]string{}
		for number, name := range f.SyscallNumbers {
			answer := f.answer(f.Info, number, unix.AF_UNIX)
			calls[answer] = append(calls[answer], name)
		}
		want := unlisted + map[*arch.Info]string{arch.X86_64: unlistedX86, arch.AARCH64: unlistedARM}[f.Info]
		if f.Info == arch.X86_64 && runtime.GOARCH != "amd64" {
			want += " arch_prctl modify_ldt" // Docker's list opens these only when it is read on x86
		}
		sorted := func(names []string) []string { return slices.Sorted(slices.Values(names)) }
		must.MapLen(t, 3, calls)
		must.MapContainsKey(t, calls, seccomp.ActionAllow)
		must.Eq(t, strings.Fields(refused), sorted(calls[refuse]))
		must.Eq(t, sorted(strings.Fields(want)), sorted(calls[unknown]))
	})
}

func TestSeccompClosesFutureAnd32BitCalls(t *testing.T) {
	onEachArchitecture(t, func(t *testing.T, f emulatedFilter) {
		for number := range 1024 {
			if f.SyscallNumbers[number] == "" {
				must.Eq(t, unknown, f.answer(f.Info, number, 0), must.Sprint(number))
			}
			must.Eq(t, unknown, f.answer(f.Info, number|arch.X32.SeccompMask, 0), must.Sprint(number))
			must.Eq(t, unknown, f.answer(arch.I386, number, 0), must.Sprint(number))
			must.Eq(t, unknown, f.answer(arch.ARM, number, 0), must.Sprint(number))
		}
	})
}

func TestSeccompDecidesNamespacesAndSocketsByTheirArgument(t *testing.T) {
	onEachArchitecture(t, func(t *testing.T, f emulatedFilter) {
		// The range covers every call's number, for which no argument may be mistaken.
		for low := range uint32(1024) {
			for _, name := range []string{"clone", "unshare"} {
				must.Eq(t, seccomp.ActionAllow, f.answer(f.Info, f.SyscallNames[name], low|unix.CLONE_NEWNS))
				must.Eq(t, refuse, f.answer(f.Info, f.SyscallNames[name], low|unix.CLONE_NEWUSER))
			}
			want := refuse
			if low == unix.AF_UNIX || low == unix.AF_INET || low == unix.AF_INET6 || low == unix.AF_NETLINK {
				want = seccomp.ActionAllow
			}
			for _, name := range []string{"socket", "socketpair"} {
				must.Eq(t, want, f.answer(f.Info, f.SyscallNames[name], low), must.Sprint(name, " ", low))
			}
		}
	})
}
