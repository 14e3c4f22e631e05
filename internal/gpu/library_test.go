package gpu

import (
	"errors"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

func TestUsedHasAllButTheReserveAndListsOnlyWhatLiveProcessesOwn(t *testing.T) {
	alone(t, func() {
		spec := simcard.T4
		spec.Linger = time.Hour
		card, library := oneCard(t, spec)
		first, kill := hold(t, card.Command("use", "1GiB"))
		second, _ := hold(t, card.Command("use", "2GiB", "managed", "4GiB"))
		processes, err := library.Processes(card.UUID)
		must.NoError(t, err)
		must.SliceContainsAll(t, []Process{{first, 1024, true}, {second, 2048, true}}, processes)
		yields(t, 50)(library.Utilization(card.UUID))

		kill()
		yields(t, []Process{{second, 2048, true}})(library.Processes(card.UUID))
		before := card.Calls()
		yields(t, 7*size.GiB+8)(library.Used(card.UUID))
		must.Eq(t, simcard.Calls{MemoryReads: before.MemoryReads + 1, ProcessLists: before.ProcessLists}, card.Calls())
	})
}

func TestAProcessInAPidNamespaceIsListedByItsHostPid(t *testing.T) {
	testenv.Root(t)
	alone(t, func() {
		card, library := oneCard(t, simcard.RTX4090)
		cmd := card.Command("use", "1GiB")
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID}
		pid, _ := hold(t, cmd)
		yields(t, []Process{{pid, 1024, true}})(library.Processes(card.UUID))
	})
}

func TestOddListsGiveEachProcessOnceAndNoFalseFigure(t *testing.T) {
	alone(t, func() {
		card, library := oneCard(t, simcard.RTX4090)
		pid, _ := hold(t, card.Command("use", "1GiB"))
		for fault, want := range map[simcard.Fault]Process{
			simcard.TwoLists:     {pid, 1024, true},
			simcard.UnknownUsage: {pid, 0, false},
			simcard.GarbledUsage: {pid, 0, false},
		} {
			card.Set(fault)
			yields(t, []Process{want})(library.Processes(card.UUID))
			card.Clear(fault)
		}
		card.Invent(1, 512)
		yields(t, []Process{{1, 512, true}, {pid, 1024, true}})(library.Processes(card.UUID))
		card.Set(simcard.BadListSize)
		must.ErrorContains(t, errorOf(library.Processes(card.UUID)), "malformed")
	})
}

func TestMergeKeepsTheLargestBelievableFigureOfRealPids(t *testing.T) {
	must.Eq(t, []Process{{7, 3, true}, {8, 100, true}, {9, 0, false}}, merge([]nvml.ProcessInfo{
		{Pid: 9, UsedGpuMemory: 101 << 20},
		{Pid: 7, UsedGpuMemory: 3 << 20},
		{Pid: 7, UsedGpuMemory: 2 << 20},
		{Pid: 7, UsedGpuMemory: math.MaxUint64},
		{Pid: 8, UsedGpuMemory: 100 << 20},
		{Pid: 0, UsedGpuMemory: 1 << 20},
		{Pid: math.MaxUint32, UsedGpuMemory: 1 << 20},
	}, 100))
}

func TestACardWorksAgainAfterErrorsAndAfterBeingLost(t *testing.T) {
	alone(t, func() {
		card, library := oneCard(t, simcard.RTX4090)
		for _, fault := range []simcard.Fault{simcard.Errors, simcard.Lost} {
			yields(t, size.MiB(8))(library.Used(card.UUID))
			card.Set(fault)
			for _, err := range []error{errorOf(library.Used(card.UUID)), errorOf(library.Processes(card.UUID)), errorOf(library.Utilization(card.UUID))} {
				must.Error(t, err)
				must.Eq(t, fault == simcard.Lost, errors.Is(err, ErrLost))
			}
			card.Clear(fault)
			yields(t, size.MiB(8))(library.Used(card.UUID))
		}
	})
}

func TestAHungCardTiesUpFewThreadsAndNoOtherCardAndRecovers(t *testing.T) {
	alone(t, func() {
		node, library := newNode(t, simcard.RTX4090, simcard.T4)
		discover(t, library)
		hung, other := node.Card(0), node.Card(1)
		hung.Set(simcard.Hang)
		library.callDeadline = brief
		for range callsPerCard {
			must.ErrorIs(t, errorOf(library.Processes(hung.UUID)), ErrTimeout)
			must.ErrorIs(t, errorOf(library.Used(hung.UUID)), ErrTimeout)
		}
		eventually(t, func() bool { return hung.Calls().Hanging == callsPerCard })

		library.callDeadline = patience
		yields(t, size.MiB(8))(library.Used(other.UUID))
		must.NoError(t, errorOf(library.Processes(other.UUID)))
		must.Len(t, 2, discover(t, library).Cards)
		must.Eq(t, callsPerCard, hung.Calls().Hanging)

		hung.Clear(simcard.Hang)
		yields(t, size.MiB(8))(library.Used(hung.UUID))
	})
}

// newCgroup makes an empty cgroup v2 folder, on a unified or a hybrid host.
func newCgroup(t *testing.T) string {
	t.Helper()
	for _, mount := range []string{"/sys/fs/cgroup", "/sys/fs/cgroup/unified"} {
		var fs unix.Statfs_t
		if unix.Statfs(mount, &fs) == nil && fs.Type == unix.CGROUP2_SUPER_MAGIC {
			dir, err := os.MkdirTemp(mount, "gpushare-test")
			must.NoError(t, err)
			t.Cleanup(func() { must.NoError(t, os.Remove(dir)) })
			return dir
		}
	}
	testenv.Missing(t, "a cgroup v2 mount")
	return ""
}

func outputIn(t *testing.T, cgroup string, cmd *exec.Cmd) string {
	t.Helper()
	dir, err := os.Open(cgroup)
	must.NoError(t, err)
	cmd.SysProcAttr = &syscall.SysProcAttr{UseCgroupFD: true, CgroupFD: int(dir.Fd())}
	output, err := cmd.CombinedOutput()
	must.NoError(t, errors.Join(err, dir.Close()), must.Sprintf("%s", output))
	return string(output)
}

func TestAHardLimitBindsTheSumOfOneCgroupsProcesses(t *testing.T) {
	testenv.Root(t)
	alone(t, func() {
		spec := simcard.RTX4090
		spec.HardLimits = true
		card, library := oneCard(t, spec)
		limited, free := newCgroup(t), newCgroup(t)
		must.NoError(t, library.SetLimit(card.UUID, limited, 2*size.GiB))

		output := outputIn(t, limited, card.Command("total", "use 1GiB", "managed 4GiB",
			"fork", "use 1GiB", "say fitted", "try 1025MiB", "end", "wait"))
		must.StrHasPrefix(t, "2048\nfitted\ntorch.OutOfMemoryError: CUDA out of memory", output)
		must.Eq(t, "24192\n", outputIn(t, free, card.Command("use 3GiB", "total")))

		must.ErrorContains(t, library.SetLimit(card.UUID, free, 30*size.GiB), "does not fit")
		must.ErrorContains(t, library.SetLimit(card.UUID, filepath.Join(free, "absent"), size.GiB), "absent")

		// A cgroup of the same name starts without the old one's limit.
		must.NoError(t, errors.Join(os.Remove(limited), os.Mkdir(limited, 0o755)))
		card.Set(simcard.LimitsFail)
		must.ErrorContains(t, library.SetLimit(card.UUID, limited, size.GiB), "setting a hard limit")
		must.Eq(t, "24192", strings.TrimSpace(outputIn(t, limited, card.Command("total"))))
	})
}

// BenchmarkDeadline is what this package adds to each NVML call.
func BenchmarkDeadline(b *testing.B) {
	calls := make(gate, callsPerCard)
	b.ReportAllocs()
	for b.Loop() {
		if _, err := within(calls, callDeadline, func() (size.MiB, error) { return 0, nil }); err != nil {
			b.Fatal(err)
		}
	}
}
