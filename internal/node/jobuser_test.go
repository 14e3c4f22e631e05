package node

import (
	"strconv"
	"syscall"
	"testing"

	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/jobspec"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/sandbox"
)

func TestJobsKeepTheirUsersAndShareNone(t *testing.T) {
	n := &Node{config: Config{StateDir: t.TempDir()}}
	// So many that some are sure to want the same block.
	jobs := map[int]string{}
	for round := range 2 {
		for i := range 600 {
			task := nomadplugin.Task{Namespace: strconv.Itoa(i % 2), JobID: strconv.Itoa(i / 2)}
			u, err := n.jobUser(task, Job{})
			must.NoError(t, err)
			if round == 1 {
				must.Eq(t, task.Namespace+task.JobID, jobs[u.UID])
			}
			jobs[u.UID] = task.Namespace + task.JobID
		}
	}
	must.MapLen(t, 600, jobs)
}

func TestAFullTableReusesTheBlockThatHasBeenIdleLongest(t *testing.T) {
	n := &Node{config: Config{StateDir: t.TempDir()}, tasks: map[string]*Task{"running": {}}}
	n.tasks["running"].view.Store(&state{})
	blocks := []int{sandbox.FirstJobID, sandbox.FirstJobID + blockSize, sandbox.FirstJobID + 2*blockSize}
	for i, block := range blocks {
		first, err := n.claimBlock(strconv.Itoa(i), blocks)
		must.NoError(t, err)
		must.Eq(t, block, first)
		used := unix.Timeval{Sec: int64(i)}
		must.NoError(t, unix.Lutimes(n.config.StateDir+"/users/"+strconv.Itoa(first), []unix.Timeval{used, used}))
	}
	n.tasks["running"].view.Store(&state{record: record{User: sandbox.User{FirstID: blocks[0]}}})
	first, err := n.claimBlock("new", blocks)
	must.NoError(t, err)
	must.Eq(t, blocks[1], first)
}

func TestRealTimeSignalsAreRead(t *testing.T) {
	for name, want := range map[string]syscall.Signal{"SIGRTMIN+3": 37, "rtmin": 34, "SIGRTMAX-2": 62, "RTMAX": 64, "SIGRTMIN-1": 0, "SIGRTMAX+1": 0} {
		got, _ := jobspec.ParseSignal(name)
		must.Eq(t, want, got, must.Sprint(name))
	}
}
