package driver

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/image"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/metrics"
	"github.com/gpushare/gpushare/internal/nomadplugin"
)

// lockWait covers a driver that is still on its way out.
const lockWait = 10 * time.Second

// node is the driver at work: one state_dir, its cards and its tasks.
type node struct {
	config   agentConfig
	log      hclog.Logger
	events   chan<- nomadplugin.Event
	nvml     *gpu.Library
	watchdog *enforcer.Watchdog
	metrics  *metrics.Metrics
	images   *image.Store
	// tasksDir holds a folder for each task of this boot.
	tasksDir string
	// agentPaths are Nomad's and the driver's own folders.
	agentPaths []string
	// held stays open for as long as the driver runs.
	held []io.Closer

	// starting makes a repeated start find the first one's task.
	starting sync.Mutex
	// changing orders edits of the settings, which reach the disk without mu.
	changing sync.Mutex

	mu    sync.Mutex
	tasks map[string]*task
	// destroyed lists the tasks that are kept only for their exit, oldest first.
	destroyed []string
	ledger    *ledger.Ledger
	settings  settings
	found     gpu.Inventory
	// noCards is why nothing was found, and misfit why the config does not suit what was.
	noCards, misfit error
	layout          fingerprint.Node
	readings        map[string]enforcer.Reading
	verdicts        []control.Verdict
	notes           []string
	// rearranged is closed and replaced when the layout changes.
	rearranged chan struct{}
}

// openNode takes over state_dir and the tasks in it. Nothing is admitted until
// every record is back in the ledger.
func openNode(ctx context.Context, config agentConfig, log hclog.Logger, events chan<- nomadplugin.Event) (*node, error) {
	lock, err := lockStateDir(config.stateDir)
	if err != nil {
		return nil, err
	}
	n := &node{
		config: config, log: log, events: events, held: []io.Closer{lock},
		nvml: gpu.Open(config.nvmlLibrary), ledger: ledger.New(config.reserved), agentPaths: agentPaths(config.stateDir),
		tasks: map[string]*task{}, readings: map[string]enforcer.Reading{}, rearranged: make(chan struct{}),
	}
	n.watchdog, n.metrics = enforcer.New(ctx, config.watchdog, n.nvml, n.observe), metrics.New(n.Status)
	if n.images, err = image.Open(config.images); err == nil {
		err = n.restoreTasks()
	}
	if err != nil {
		n.close()
		return nil, err
	}
	n.settings, err = loadSettings(config)
	n.note("earlier `gpushare set` and `drain` commands may be lost", err)

	n.discover()
	n.resumeTasks()
	n.hold("the command line cannot reach the driver")(control.Serve(config.stateDir, n))
	if config.metricsAddress != "" {
		n.hold("metrics_address is not served")(n.metrics.Serve(config.metricsAddress))
	}
	go n.tend(ctx)
	return n, nil
}

// note tells the operator of something that the driver can work without.
func (n *node) note(what string, err error) {
	if err != nil {
		n.log.Warn(what, "error", err)
		n.mu.Lock()
		defer n.mu.Unlock()
		n.notes = append(n.notes, fmt.Sprintf("%s: %v", what, err))
	}
}

func (n *node) hold(otherwise string) func(io.Closer, error) {
	return func(c io.Closer, err error) {
		if n.note(otherwise, err); err == nil {
			n.held = append(n.held, c)
		}
	}
}

// close leaves the tasks running.
func (n *node) close() {
	for _, c := range slices.Backward(n.held) {
		_ = c.Close()
	}
}

func lockStateDir(dir string) (*os.File, error) {
	if err := errors.Join(os.MkdirAll(filepath.Dir(dir), 0o755), os.MkdirAll(dir, 0o700)); err != nil {
		return nil, fmt.Errorf("making state_dir: %w", err)
	}
	lock, err := os.Open(dir)
	if err != nil {
		return nil, fmt.Errorf("opening state_dir: %w", err)
	}
	// Records hold secrets, and say what root will run.
	if info, err := lock.Stat(); err != nil || info.Sys().(*syscall.Stat_t).Uid != 0 || info.Mode().Perm()&0o022 != 0 || lock.Chmod(0o700) != nil {
		_ = lock.Close()
		return nil, fmt.Errorf("state_dir %s must be a folder of its own that only root can write to", dir)
	}
	for deadline := time.Now().Add(lockWait); syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) != nil; time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			_ = lock.Close()
			return nil, fmt.Errorf("another gpushare driver is using state_dir %s: stop it, or give each agent its own", dir)
		}
	}
	return lock, nil
}
