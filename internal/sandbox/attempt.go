package sandbox

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runc/libcontainer"
	"github.com/opencontainers/runc/libcontainer/specconv"
	"golang.org/x/sys/unix"
)

// attempt is one container, inside the supervisor.
type attempt struct {
	Launch
	task Task
	// dir is a tmpfs for the container's state and staged mounts.
	dir string

	reaper    *reaper
	container *libcontainer.Container
	main      *libcontainer.Process
	mainChild child
	relays    []*relay
}

func (a *attempt) start(logs [2]*os.File) (err error) {
	if a.reaper, err = startReaper(); err != nil {
		return fmt.Errorf("making the pid namespace: %w", err)
	}
	if err := a.create(); err != nil {
		return err
	}
	var pipes []*os.File
	defer func() { closeAll(pipes...) }()
	for _, log := range logs {
		r, pipe, err := startRelay(log, a.OOMPatterns)
		if err != nil {
			return err
		}
		a.relays, pipes = append(a.relays, r), append(pipes, pipe)
	}
	a.main = a.process(a.Args)
	a.main.Init, a.main.Stdout, a.main.Stderr = true, pipes[0], pipes[1]
	if a.mainChild, err = a.reaper.children.start(a.container.Start, a.main); err != nil {
		return err
	}
	if err := a.weighScope(); err != nil {
		return err
	}
	return a.container.Exec()
}

func (a *attempt) create() error {
	mounts, err := a.prepareFilesystem()
	if err != nil {
		return fmt.Errorf("preparing the task's folders: %w", err)
	}
	if a.Image == "" {
		a.findCommand()
	}
	spec, err := a.spec(mounts)
	if err != nil {
		return err
	}
	a.Env = spec.Process.Env
	// libcontainer takes the working directory as the bundle, where CDI's hooks read this.
	text, err := json.Marshal(spec)
	if err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(a.dir, "config.json"), text, 0o600); err != nil {
		return err
	}
	if err := os.Chdir(a.dir); err != nil {
		return err
	}
	config, err := specconv.CreateLibcontainerConfig(&specconv.CreateOpts{Spec: spec, NoNewKeyring: true})
	if err != nil {
		return err
	}
	a.container, err = libcontainer.Create(filepath.Join(a.dir, "state"), "task", config)
	return err
}

// weighScope puts the CPU weight on Nomad's cgroup, as that is the one that
// competes with other tasks.
func (a *attempt) weighScope() error {
	if !a.Cgroup.Nested || a.Limits.CPUShares == 0 {
		return nil
	}
	weight := cgroups.ConvertCPUSharesToCgroupV2Value(a.Limits.CPUShares)
	return cgroups.WriteFile(filepath.Join(cgroupMount, filepath.Dir(a.Cgroup.Path)), "cpu.weight", strconv.FormatUint(weight, 10))
}

func (a *attempt) process(args []string) *libcontainer.Process {
	return &libcontainer.Process{
		Args: args, Env: a.Env, Cwd: a.WorkDir,
		UID: a.User.UID, GID: a.User.GID, AdditionalGroups: a.User.Groups,
	}
}

// wait returns once every process of the attempt is gone.
func (a *attempt) wait() *Exit {
	var timedOut atomic.Bool
	if a.TimeLimit > 0 {
		defer time.AfterFunc(a.TimeLimit, func() {
			timedOut.Store(true)
			a.reaper.kill()
		}).Stop()
	}
	exit := <-a.mainChild.exit
	exit.TimedOut = timedOut.Load() && exit.Signal == int(unix.SIGKILL)
	if m, err := a.Cgroup.manager(); err == nil {
		kills, _ := m.OOMKillCount() // unknown counts as none
		exit.OutOfRAM = kills > 0
	}
	a.cleanUp()
	for _, r := range a.relays {
		if r.errorAt.After(exit.GPUErrorAt) {
			exit.GPUErrorAt = r.errorAt
		}
	}
	return exit
}

// cleanUp undoes as much of start as was done. The driver removes a cgroup that stays behind.
func (a *attempt) cleanUp() {
	if a.reaper != nil {
		a.reaper.kill()
		a.reaper.wait()
	}
	for _, r := range a.relays {
		r.drain()
	}
	if a.container != nil {
		_ = a.container.Destroy()
	}
	_ = os.Chdir("/")
	_ = unix.Unmount(a.dir, unix.MNT_DETACH)
}

// startFailure uses a shell's codes: 127 for a missing command, else 126.
func startFailure(err error) *Exit {
	// The cause comes as text from another process, behind libcontainer's preamble.
	_, cause, aboutCommand := strings.Cut(err.Error(), "exec: ")
	switch {
	case !aboutCommand:
		return &Exit{At: time.Now(), Code: 126, StartError: strings.TrimPrefix(err.Error(), "unable to start container process: error during container init: ")}
	case strings.Contains(cause, "permission denied"), strings.Contains(cause, "is a directory"):
		return &Exit{At: time.Now(), Code: 126, StartError: cause}
	default:
		return &Exit{At: time.Now(), Code: 127, StartError: cause}
	}
}
