package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	"github.com/prometheus/procfs"
	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

const driverProgram = "nomad-driver-gpushare"

// fragileNode is a node to inflict faults on. It has a small disk for
// state_dir, a binary of its own, and a journal in which tasks note what they do.
type fragileNode struct {
	node
	// keys are the names of all task folders seen, which also end their cgroups' names.
	keys *sync.Map
}

func startFragileNode(t *testing.T, cards []simcard.Spec) fragileNode {
	t.Helper()
	return startFragileNodeWith(t, rig.NodeConfig{Cards: cards}, linkProgram)
}

func linkProgram(n *rig.Node, installed string) error {
	return os.Symlink(filepath.Join(n.Cluster.PluginDir, driverProgram), installed)
}

// startFragileNodeWith has install put the binary in its place.
func startFragileNodeWith(t *testing.T, config rig.NodeConfig, install func(n *rig.Node, installed string) error) fragileNode {
	t.Helper()
	config.Prepare = func(n *rig.Node, config *rig.NodeConfig) error {
		config.PluginDir = filepath.Join(n.Dir, "plugins")
		return errors.Join(
			os.Mkdir(config.PluginDir, 0o755),
			install(n, filepath.Join(config.PluginDir, driverProgram)),
			os.Mkdir(n.StateDir, 0o700),
			unix.Mount("tmpfs", n.StateDir, "tmpfs", 0, "size=2m,mode=700"),
		)
	}
	n := fragileNode{startNode(t, config), new(sync.Map)}
	t.Cleanup(func() { must.NoError(t, unix.Unmount(n.StateDir, unix.MNT_DETACH)) })
	n.raise("journal")
	must.NoError(t, os.Chmod(n.signal("journal"), 0o666))
	return n
}

// note is a shell command that adds a line to the journal.
func (n fragileNode) note(line string) string {
	return fmt.Sprintf("echo %s >> %s", line, n.signal("journal"))
}

func (n fragileNode) journal() []string {
	text, err := os.ReadFile(n.signal("journal"))
	must.NoError(n.t, err)
	return strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' })
}

func (n fragileNode) awaitJournal(line string) {
	n.t.Helper()
	eventually(n.t, func() error { return expect(slices.Contains(n.journal(), line), "%q is not in %q", line, n.journal()) })
}

func (n fragileNode) taskFolders() []string {
	folders, _ := filepath.Glob(filepath.Join(n.StateDir, "tasks", "*", "*")) // the pattern is well formed
	for _, folder := range folders {
		n.keys.Store(filepath.Base(folder), true)
	}
	return folders
}

// supervisorProcess is a task's supervisor process.
type supervisorProcess struct {
	procfs.Proc
	folder string
}

// supervisors lists the supervisors that answer, by job.
func (n fragileNode) supervisors() map[string]supervisorProcess {
	processes, err := n.Find(sandbox.SupervisorName)
	must.NoError(n.t, err)
	byJob := map[string]supervisorProcess{}
	for _, p := range processes {
		args, _ := p.CmdLine() // it may have ended
		if len(args) != 2 {
			continue
		}
		// A child that a supervisor has just forked looks like it, but leads no session.
		if session, err := unix.Getsid(p.PID); err != nil || session != p.PID {
			continue
		}
		var record struct{ Task struct{ Job string } }
		if status, _ := sandbox.Attach(args[1]).Status(time.Minute); json.Unmarshal(status.Memo, &record) == nil {
			byJob[record.Task.Job] = supervisorProcess{p, args[1]}
		}
	}
	return byJob
}

func (n fragileNode) supervisorOf(r run) supervisorProcess {
	n.t.Helper()
	all := n.supervisors()
	must.MapContainsKey(n.t, all, r.ID)
	return all[r.ID]
}

// kill kills processes of this node, and waits for their end.
func (n fragileNode) kill(processes ...procfs.Proc) {
	n.t.Helper()
	for _, p := range processes {
		_ = unix.Kill(p.PID, unix.SIGKILL) // it may have ended
	}
	for _, p := range processes {
		eventually(n.t, func() error {
			stat, err := p.Stat()
			return expect(err != nil || stat.State == "Z", "process %d lives", p.PID)
		})
	}
}

// killDriver returns once Nomad has launched another.
func (n fragileNode) killDriver(meanwhile func()) {
	n.t.Helper()
	drivers, err := n.Find(driverProgram)
	must.NoError(n.t, err)
	must.SliceNotEmpty(n.t, drivers)
	n.kill(drivers...)
	meanwhile()
	n.awaitDriver()
}

func (n fragileNode) awaitDriver() {
	n.t.Helper()
	n.awaitStatus(func(control.Status) bool { return true })
}

func (n fragileNode) restartAgent(signal unix.Signal, meanwhile func()) {
	n.t.Helper()
	must.NoError(n.t, n.Stop(signal))
	meanwhile()
	must.NoError(n.t, n.Start(patient(n.t)))
	n.awaitDriver()
}

func (n fragileNode) stopAgent(meanwhile func()) { n.restartAgent(unix.SIGTERM, meanwhile) }
func (n fragileNode) killAgent(meanwhile func()) { n.restartAgent(unix.SIGKILL, meanwhile) }

// upgrade puts a copy of today's binary in the place of the node's, and restarts the agent.
func (n fragileNode) upgrade(meanwhile func()) {
	n.t.Helper()
	n.stopAgent(func() {
		must.NoError(n.t, installProgram(filepath.Join(n.Cluster.PluginDir, driverProgram), filepath.Join(n.Dir, "plugins", driverProgram)))
		meanwhile()
	})
}

// installProgram makes a new file, as a package manager does, so that the old one's processes run on.
func installProgram(from, to string) error {
	if out, err := exec.Command("install", from, to).CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	return nil
}

// damageRecords spoils every record in one of several ways, and has the driver read them.
func (n fragileNode) damageRecords(meanwhile func()) {
	n.t.Helper()
	n.stopAgent(func() {
		meanwhile()
		damage := []string{"", `{"version":1,"task":{"id":`, "{}", "\x00\x00\x00\x00", `{"version":1,"phase":7}`}
		for i, folder := range n.taskFolders() {
			must.NoError(n.t, os.WriteFile(filepath.Join(folder, "task.json"), []byte(damage[i%len(damage)]), 0o600))
		}
	})
}

// fillDisk leaves state_dir without a free block until free is called.
func (n fragileNode) fillDisk() (free func()) {
	n.t.Helper()
	ballast := filepath.Join(n.StateDir, "ballast")
	must.NoError(n.t, os.Mkdir(ballast, 0o700))
	// With a second link, a file that is deleted frees nothing.
	for _, folder := range n.taskFolders() {
		for _, name := range []string{"task.json", "status.json"} {
			_ = os.Link(filepath.Join(folder, name), filepath.Join(ballast, filepath.Base(folder)+name)) // it may not exist
		}
	}
	must.ErrorIs(n.t, os.WriteFile(filepath.Join(ballast, "rest"), make([]byte, 2<<20), 0o600), unix.ENOSPC)
	return func() { must.NoError(n.t, os.RemoveAll(ballast)) }
}

// reboot ends every process and cgroup of the node, and changes the boot id that its records are filed under.
func (n fragileNode) reboot(meanwhile func()) {
	n.t.Helper()
	n.killAgent(func() {
		eventually(n.t, func() error {
			// Frozen first, so that none lives to write down another's end.
			processes, err := n.Processes()
			for _, p := range processes {
				_ = unix.Kill(p.PID, unix.SIGSTOP) // it may have ended
			}
			n.kill(processes...)
			return errors.Join(err, expect(len(processes) == 0, "%d processes are left", len(processes)))
		})
		eventually(n.t, func() (err error) {
			for _, cgroup := range n.cgroupsOfTasks() {
				err = errors.Join(err, os.Remove(cgroup))
			}
			return err
		})
		boots, err := filepath.Glob(filepath.Join(n.StateDir, "tasks", "*"))
		must.NoError(n.t, err)
		must.Len(n.t, 1, boots)
		must.NoError(n.t, os.Rename(boots[0], filepath.Join(n.StateDir, "tasks", "an-earlier-boot")))
		meanwhile()
	})
}

func (n fragileNode) cgroupsOfTasks() (found []string) {
	n.taskFolders()
	// Other tests' cgroups come and go, so errors are expected.
	_ = filepath.WalkDir("/sys/fs/cgroup", func(path string, entry fs.DirEntry, err error) error {
		if _, ours := n.keys.Load(path[strings.LastIndex(path, "-")+1:]); ours && err == nil && entry.IsDir() {
			found = append(found, path)
		}
		return nil
	})
	return found
}

// leavesNothing purges the node's jobs, and requires that no trace of them stays.
func (n fragileNode) leavesNothing() {
	n.t.Helper()
	must.NoError(n.t, n.Purge(patient(n.t)))
	n.awaitLoad(0, 0)
	eventually(n.t, func() error {
		left := slices.Concat(n.taskFolders(), n.cgroupsOfTasks())
		for _, program := range []string{sandbox.SupervisorName, sandbox.GuardName, "gpushare-reaper", "sh", filepath.Base(n.Sim.Workload())} {
			processes, err := n.Find(program)
			must.NoError(n.t, err)
			for _, p := range processes {
				left = append(left, fmt.Sprint(program, " ", p.PID))
			}
		}
		mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(n.Dir))
		for _, m := range mounts {
			if m.Mountpoint != n.StateDir {
				left = append(left, m.Mountpoint)
			}
		}
		return errors.Join(err, expect(len(left) == 0, "left behind: %q", left))
	})
}
