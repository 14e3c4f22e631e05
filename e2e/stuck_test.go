package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/procfs"
	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/statefile"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// Nomad says "running" of a task that is pulling, one that hangs and one whose
// output is lost. A wait that runs out therefore also says what the node itself has.

// whereStuck describes the job's first allocation that has not ended.
func (r run) whereStuck() string {
	allocs, _ := r.Allocs(patient(r.t)) // the test has failed already
	i := slices.IndexFunc(allocs, func(a rig.Alloc) bool { return !rig.Ended(a) })
	if i < 0 {
		return ""
	}
	id, dir := allocs[i].ID, allocs[i].NodeDir()
	lines := slices.Concat(phasesOf(id, dir), logFilesOf(id, dir), processesAround(id))
	return fmt.Sprintf("on the node, allocation %.8s has:\n\t%s", id, strings.Join(lines, "\n\t"))
}

func phasesOf(alloc, nodeDir string) (lines []string) {
	paths, _ := filepath.Glob(filepath.Join(nodeDir, "state", "tasks", "*", "*", "task.json")) // the pattern is well formed
	for _, path := range paths {
		record, _ := statefile.Read[struct {
			Task    struct{ ID, Name string }
			Phase   string
			Attempt int
		}](path) // one that cannot be read is left out
		if strings.HasPrefix(record.Task.ID, alloc) {
			lines = append(lines, fmt.Sprintf("task %q %s, attempt %d", record.Task.Name, record.Phase, record.Attempt))
		}
	}
	return lines
}

// logFilesOf reads the disk, since Nomad's answer may be what is missing.
func logFilesOf(alloc, nodeDir string) (lines []string) {
	dir := filepath.Join(nodeDir, "agent", "data", "alloc", alloc, "alloc", "logs")
	files, _ := os.ReadDir(dir) // errors here mean that Nomad has just removed something
	for _, file := range files {
		path := filepath.Join(dir, file.Name())
		if file.Type().IsRegular() {
			text, _ := os.ReadFile(path)
			lines = append(lines, fmt.Sprintf("%s ends %q", file.Name(), text[max(0, len(text)-200):]))
		} else if fifo, err := unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil {
			// Output waits here if Nomad's collector has given up.
			unread, _ := unix.IoctlGetInt(fifo, unix.TIOCINQ)
			lines = append(lines, fmt.Sprintf("%s has %d bytes unread", file.Name(), unread))
			_ = unix.Close(fifo)
		}
	}
	return lines
}

// processesAround lists those with a file of the allocation open, which are its log
// collectors and supervisors, and also their parents and all that descends from them.
func processesAround(alloc string) (lines []string) {
	all, _ := procfs.AllProcs() // errors here mean that a process has ended
	parent := map[int]int{}
	var pids []int
	for _, p := range all {
		stat, _ := p.Stat()
		files, _ := p.FileDescriptorTargets()
		if parent[p.PID] = stat.PPID; slices.ContainsFunc(files, func(file string) bool { return strings.Contains(file, alloc) }) {
			pids = append(pids, p.PID)
		}
	}
	for _, p := range all {
		near := slices.ContainsFunc(pids, func(pid int) bool { return parent[pid] == p.PID })
		for up := p.PID; up > 1 && !near; up = parent[up] {
			near = slices.Contains(pids, up)
		}
		if args, _ := p.CmdLine(); near && len(args) > 0 {
			lines = append(lines, fmt.Sprintf("process %d %.40q: %s", p.PID, filepath.Base(args[0])+" "+strings.Join(args[1:], " "), threadWaits(p.PID)))
		}
	}
	return lines
}

// threadWaits gives each distinct state of a process's threads, with the kernel function that it waits in.
func threadWaits(pid int) []string {
	threads, _ := procfs.AllThreads(pid) // it may have ended
	var waits []string
	for _, thread := range threads {
		stat, _ := thread.Stat()
		function, _ := thread.Wchan()
		waits = append(waits, stat.State+":"+function)
	}
	slices.Sort(waits)
	return slices.Compact(waits)
}

func TestAFailedWaitSaysWhereTheTaskIsStuck(t *testing.T) {
	n := startFragileNode(t, oneCard)
	r := n.submit(rig.Job{Shell: "echo ready; exec sleep 1000"})
	r.whenRunning()
	supervisor := n.supervisorOf(r).PID
	must.NoError(t, unix.Kill(supervisor, unix.SIGSTOP))
	defer func() { must.NoError(t, unix.Kill(supervisor, unix.SIGCONT)) }()
	var said string
	eventually(t, func() error {
		said = r.whereStuck()
		return expect(strings.Contains(said, "[T:") && strings.Contains(said, `"sleep 1000": [S:`), "no frozen supervisor of a sleeping task %s", said)
	})
	containsAll(t, said, `task "work" running, attempt 1`, `work.stdout.0 ends "ready\n"`, ".work.stdout.fifo has 0 bytes unread", "logmon", driverProgram)
}
