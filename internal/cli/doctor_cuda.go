package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/driverlibs"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/sandbox"
)

// probeDeadline allows for waking every card on a node without persistence mode.
const probeDeadline = time.Minute

// checkCUDA starts CUDA as a task would: in a sandbox, without privileges, and
// with only the libraries and device nodes that a task gets.
func (e *exam) checkCUDA(cards []gpu.Card, driverVersion string) {
	const topic = "CUDA"
	if self, err := os.Stat("/proc/self/exe"); err == nil && self.Mode()&0o001 == 0 {
		e.warn(topic, "it was not tried, as a sandbox's user may not run this program", "give this program mode 755")
		return
	}
	files, err := driverlibs.Find(e.setup.NVMLLibrary, driverVersion)
	if err != nil {
		e.fail(topic, err.Error(), "correct nvml_library")
		return
	}
	l := sandbox.Launch{
		Attempt: 1, Args: []string{probePath}, WorkDir: "/", Network: sandbox.Network{None: true},
		User:   sandbox.Nobody,
		Limits: sandbox.Limits{Shm: 1, Processes: 256},
	}
	for _, name := range deviceNodes(cards) {
		l.Devices = append(l.Devices, sandbox.Device{Source: filepath.Join(e.setup.DevRoot, name), Target: "/dev/" + name, Permissions: "rw"})
	}
	env := map[string]string{}
	files.Give(&l, env)
	for name, value := range env {
		l.Env = append(l.Env, name+"="+value)
	}

	const mend = "install all of the NVIDIA driver's libraries, in one folder; after an upgrade, reboot"
	switch exit, said, err := runProbe(l); {
	case err != nil:
		e.fail(topic, "it could not be tried in a sandbox: "+err.Error(), "mend any other line marked FAIL, and check the kernel log")
	case exit.Code != 0:
		e.fail(topic, fmt.Sprintf("it does not start in a sandbox, with NVML in %s: %s", files.Dir, cmp.Or(said, fmt.Sprint("exit code ", exit.Code))), mend)
	case said != strconv.Itoa(len(cards)):
		e.fail(topic, fmt.Sprintf("in a sandbox with %d cards it finds %s", len(cards), said), "check nvidia-smi and the kernel log")
	case files.Missing() != nil:
		e.warn(topic, fmt.Sprintf("it starts in a sandbox, but %v, so an image needs a CDI spec", files.Missing()), mend)
	default:
		e.ok(topic, "it starts in a sandbox, with the libraries in %s", files.Dir)
	}
}

// runProbe launches this program under a supervisor of its own, returns what it
// printed, and leaves nothing behind.
func runProbe(l sandbox.Launch) (_ *sandbox.Exit, said string, err error) {
	self, err := os.Executable()
	if err != nil {
		return nil, "", err
	}
	dir, err := os.MkdirTemp("", "doctor")
	if err != nil {
		return nil, "", err
	}
	supervisor := sandbox.Attach(dir)
	l.Cgroup = sandbox.Cgroup{Path: "/gpushare-" + filepath.Base(dir)}
	l.Mounts = append(l.Mounts, sandbox.Mount{Source: self, Target: probePath, ReadOnly: true})
	defer func() { err = cmp.Or(err, errors.Join(supervisor.Remove(), l.Cgroup.Remove())) }()

	task, log, err := makeAllocation(filepath.Join(dir, "allocation"))
	if err != nil {
		return nil, "", err
	}
	defer func() { _ = log.Close() }()
	if err := supervisor.Start(task); err != nil {
		return nil, "", err
	}
	if err := supervisor.Launch(l); err != nil {
		return nil, "", fmt.Errorf("%w %s", err, supervisor.LastWords())
	}
	ctx, cancel := context.WithTimeout(context.Background(), probeDeadline)
	defer cancel()
	for status := range supervisor.Watch(ctx) {
		if status.Exit == nil {
			continue
		}
		if status.Exit.StartError != "" {
			return nil, "", errors.New(status.Exit.StartError)
		}
		if err := supervisor.CloseLogs(); err != nil {
			return nil, "", err
		}
		output, err := io.ReadAll(log)
		return status.Exit, strings.TrimSpace(string(output)), err
	}
	return nil, "", fmt.Errorf("it gave no answer within %v", probeDeadline)
}

// makeAllocation lays out a task's folders as Nomad does, and opens the task's log.
func makeAllocation(dir string) (sandbox.Task, *os.File, error) {
	log := filepath.Join(dir, "alloc", "logs", "fifo")
	task := sandbox.Task{AllocDir: dir, Name: "probe", Stdout: log, Stderr: log}
	for _, folder := range []string{"alloc/logs", "probe/local", "probe/secrets", "probe/tmp"} {
		if err := os.MkdirAll(filepath.Join(dir, folder), 0o755); err != nil {
			return task, nil, err
		}
	}
	if err := unix.Mkfifo(log, 0o600); err != nil {
		return task, nil, os.NewSyscallError("mkfifo", err)
	}
	reader, err := os.OpenFile(log, os.O_RDONLY|unix.O_NONBLOCK, 0)
	return task, reader, err
}
