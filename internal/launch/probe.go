package launch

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
	"github.com/gpushare/gpushare/internal/limiter"
	"github.com/gpushare/gpushare/internal/sandbox"
)

const (
	// probeDeadline allows for waking every card on a node without persistence mode.
	probeDeadline = time.Minute
	// cardIsFull is the probe's exit code for an allocation that should have worked.
	cardIsFull = 3
	probePath  = "/.gpushare/probe"
)

// ErrUntried marks a try that says nothing of the limiter, as CUDA did not work without it either.
var ErrUntried = errors.New("it could not be tried")

// Failure is what the probe said as it failed.
type Failure struct {
	code int
	said string
}

func (f Failure) Error() string { return cmp.Or(f.said, fmt.Sprint("exit code ", f.code)) }

// Probe runs a small CUDA program as a task would: in a sandbox, without
// privileges, and with the mounts, libraries and device nodes that a task gets.
type Probe struct {
	Machine
	// Dir is the probe's own, and is removed afterwards. Its last part must be unique on the machine.
	Dir string
}

// Cgroup holds the probe's process.
func (p Probe) Cgroup() sandbox.Cgroup {
	return sandbox.Cgroup{Path: "/gpushare-" + filepath.Base(p.Dir)}
}

// CountCards starts CUDA, and takes no memory.
func (p Probe) CountCards(cards []gpu.Card) (int, error) {
	said, err := p.run(cards, nil, "count")
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(said)
}

// TryLimiter is nil if the limiter works on the card. It takes a context and 32 MiB for a moment.
func (p Probe) TryLimiter(card gpu.Card) error {
	const share = 1024
	cards := []gpu.Card{card}
	_, err := p.run(cards, &limiter.Terms{Cards: []string{card.UUID}, Share: share, Limit: share, Total: share, Wait: 5 * time.Second}, "limit", strconv.Itoa(share))
	if failure, ran := errors.AsType[Failure](err); err == nil {
		return nil
	} else if ran && failure.code == cardIsFull {
		return fmt.Errorf("%w, as the card was full", ErrUntried)
	}
	if _, without := p.run(cards, nil, "allocate"); without != nil && !errors.Is(without, limiter.ErrNotBuilt) {
		return fmt.Errorf("%w, as CUDA does not work without it either: %w", ErrUntried, without)
	}
	return err
}

// run returns what the probe printed, and leaves nothing behind.
func (p Probe) run(cards []gpu.Card, terms *limiter.Terms, args ...string) (said string, err error) {
	files, err := driverlibs.Find(p.NVMLLibrary, p.DriverVersion)
	if err != nil {
		return "", err
	}
	program := sandbox.Mount{Source: filepath.Join(p.Dir, "probe"), Target: probePath, ReadOnly: true}
	l := sandbox.Launch{
		Attempt: 1, Args: append([]string{probePath}, args...), WorkDir: "/", User: sandbox.Nobody, Network: sandbox.Network{None: true},
		Mounts: append([]sandbox.Mount{program}, p.HostPaths...), Devices: p.Devices(cards), Limiter: terms,
		Cgroup: p.Cgroup(), Limits: sandbox.Limits{Shm: 1, Processes: 256},
	}
	env := map[string]string{"GPUSHARE_CARDS": cards[0].UUID}
	files.Give(&l, env)
	l.SetEnv(env)

	supervisor := sandbox.Attach(p.Dir)
	remove := func() error { return errors.Join(supervisor.Remove(), l.Cgroup.Remove()) }
	// A driver may have died during the last probe.
	if err := remove(); err != nil {
		return "", err
	}
	defer func() { err = cmp.Or(err, remove()) }()
	task, log, err := makeAllocation(p.Dir, program.Source)
	if err != nil {
		return "", err
	}
	defer func() { _ = log.Close() }()
	if err := supervisor.Start(task); err != nil {
		return "", err
	}
	if err := supervisor.Launch(l); err != nil {
		return "", fmt.Errorf("%w %s", err, supervisor.LastWords())
	}
	return awaitProbe(supervisor, log)
}

func awaitProbe(supervisor *sandbox.Supervisor, log io.Reader) (said string, _ error) {
	ctx, cancel := context.WithTimeout(context.Background(), probeDeadline)
	defer cancel()
	for status := range supervisor.Watch(ctx) {
		if status.Exit == nil {
			continue
		}
		if status.Exit.StartError != "" {
			return "", errors.New(status.Exit.StartError)
		}
		if err := supervisor.CloseLogs(); err != nil {
			return "", err
		}
		output, err := io.ReadAll(log)
		if said = strings.TrimSpace(string(output)); status.Exit.Code != 0 {
			err = Failure{status.Exit.Code, said}
		}
		return said, err
	}
	return "", fmt.Errorf("the probe gave no answer within %v", probeDeadline)
}

// makeAllocation writes the probe, lays out a task's folders as Nomad does, and opens the task's log.
func makeAllocation(dir, program string) (sandbox.Task, *os.File, error) {
	allocation := filepath.Join(dir, "allocation")
	log := filepath.Join(allocation, "alloc", "logs", "fifo")
	task := sandbox.Task{AllocDir: allocation, Name: "probe", Stdout: log, Stderr: log}
	if err := os.Mkdir(dir, 0o700); err != nil {
		return task, nil, err
	}
	for _, folder := range []string{"alloc/logs", "probe/local", "probe/secrets", "probe/tmp"} {
		if err := os.MkdirAll(filepath.Join(allocation, folder), 0o755); err != nil {
			return task, nil, err
		}
	}
	if err := cmp.Or(limiter.WriteProbe(program), os.NewSyscallError("mkfifo", unix.Mkfifo(log, 0o600))); err != nil {
		return task, nil, err
	}
	reader, err := os.OpenFile(log, os.O_RDONLY|unix.O_NONBLOCK, 0)
	return task, reader, err
}
