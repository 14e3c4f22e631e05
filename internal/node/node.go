// Package node is the node at work: it owns the ledger, runs each task's life,
// and carries on where an earlier driver or the guard left off.
package node

import (
	"cmp"
	"context"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/metrics"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/usage"
)

// firstLook is how long Nomad's first calls wait for the cards. It covers one
// that hangs. If NVML takes longer, the node starts with those that it knew.
const firstLook = 3 * time.Second

// Node is one state_dir, its cards and its tasks.
type Node struct {
	// ctx ends the node's goroutines, and leaves its tasks running.
	ctx    context.Context
	config Config
	host   Host
	// isGuard is true in the guard's process, which has no Nomad.
	isGuard  bool
	log      hclog.Logger
	events   chan<- nomadplugin.Event
	watchdog *enforcer.Watchdog
	metrics  *metrics.Metrics
	// usage is nil in the guard.
	usage *usage.Store
	// images is nil if the cache could not be opened, and noImages says why.
	images   Images
	noImages error
	bootID   string
	// tasksDir holds a folder for each task of this boot.
	tasksDir string
	// unfit is why this driver can start no task at all.
	unfit error
	// agentPaths are Nomad's and the driver's own folders.
	agentPaths []string
	// lock holds state_dir for as long as the driver runs.
	lock *os.File

	lookout *lookout
	trials  trials

	// queueChanged has a value when a share has come or gone since the queue's state was saved.
	queueChanged chan struct{}

	// starting makes a repeated start find the first one's task.
	starting sync.Mutex
	// changing orders edits of the settings and the faults, which reach the disk without mu.
	changing sync.Mutex
	// releasing orders `gpushare release` and `undrain`. resume ends a release that the operator does not.
	releasing sync.Mutex
	resume    *time.Timer
	released  atomic.Bool
	// guarding orders the guard's starts and ends.
	guarding sync.Mutex
	hasGuard bool

	mu    sync.Mutex
	tasks map[string]*Task
	// guests has the last start of each, by its record's key.
	guests map[string]*Guest
	// destroyed lists the tasks that are kept only for their exit, oldest first.
	destroyed []string
	ledger    *ledger.Ledger
	settings  settings
	found     gpu.Inventory
	// unconfirmed cards are in found from before NVML was last started.
	unconfirmed map[string]bool
	faults      map[string]gpu.Fault
	// noCards is why nothing was found, and misfit why the config does not suit what was.
	noCards, misfit error
	// tried is true once the limiter has been, and noLimiter is why it failed.
	tried     bool
	noLimiter error
	// missing says, by pool, which of its cards the node lacks.
	missing    map[string][]string
	unwritable error
	layout     fingerprint.Node
	readings   map[string]enforcer.Reading
	verdicts   []control.Verdict
	// notes give the cause of each thing that the driver is working without.
	notes map[string]string
	// rearranged is closed and replaced when the layout changes.
	rearranged chan struct{}
}

func newNode(ctx context.Context, config Config, host Host, log hclog.Logger) *Node {
	n := &Node{
		ctx: ctx, config: config, host: host, log: log, ledger: ledger.New(config.Reserved), unfit: host.NoCgroups,
		tasks: map[string]*Task{}, unconfirmed: map[string]bool{}, faults: map[string]gpu.Fault{},
		guests: map[string]*Guest{}, lookout: newLookout(), queueChanged: make(chan struct{}, 1),
		readings: map[string]enforcer.Reading{}, notes: map[string]string{}, rearranged: make(chan struct{}),
	}
	n.watchdog, n.metrics = enforcer.New(ctx, config.Watchdog, host.Cards, n.observe), metrics.New(n.Status)
	n.ledger.HalfLife = cmp.Or(config.FairHalfLife, n.ledger.HalfLife)
	n.watchdog.Identify, n.watchdog.Stranger = host.Identify, n.meetStranger
	return n
}

// Open takes over state_dir and the tasks in it. Running tasks are put under
// watch first, and nothing else that is broken keeps the node from opening.
// Nothing is admitted until every record is back in the ledger.
func Open(ctx context.Context, config Config, host Host, log hclog.Logger, events chan<- nomadplugin.Event) (*Node, error) {
	lock, err := lockStateDir(config.StateDir)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { _ = lock.Close() })
	n := newNode(ctx, config, host, log)
	n.lock, n.events, n.agentPaths = lock, events, agentPaths(config.StateDir)
	// The guard starts no task, and so has none yield.
	n.usage, n.ledger.WhoYields = n.newUsageStore(), config.Watchdog.WhoYields

	// The guard goes on watching while NVML starts.
	patience, cancel := context.WithTimeout(ctx, firstLook)
	defer cancel()
	started, markStarted := context.WithCancel(patience)
	go func() {
		defer markStarted()
		_, _ = host.Cards.Discover() // keepLooking gets the same answer
	}()
	<-started.Done()
	guarded, err := host.Guard.Dismiss()
	n.note("the last guard has been killed, but has not ended", err)
	if err := n.takeOver(guarded); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	n.adjustGuard()

	go n.keepLooking(cancel)
	n.checkStateDir()
	n.dropEarlierBoots()
	n.usage.Open(ctx)
	n.learnAll()
	images, err := host.OpenImages(config.Images)
	if n.noImages = err; err == nil {
		n.images = images
	}
	n.note("tasks cannot use images", err)
	<-patience.Done()
	n.resumeTasks()
	go n.keepQueueSaved()
	go n.findBatches()
	go n.breakDeadlocks()
	go n.refresh()
	go n.keepShowing()
	return n, nil
}

// Serve opens the node to the command line and to Prometheus.
func (n *Node) Serve() {
	if n.config.MetricsAddress != "" {
		_, err := n.metrics.Serve(n.config.MetricsAddress)
		n.note("metrics_address is not served", err)
	}
	if !n.serveCommands() {
		// A full or read-only disk may yet be mended.
		go func() {
			for time.Sleep(refreshEvery); !n.serveCommands(); time.Sleep(refreshEvery) {
			}
		}()
	}
}

// serveCommands reports whether the command line can now reach the driver.
func (n *Node) serveCommands() bool {
	_, err := control.Serve(n.config.StateDir, n)
	n.note("the command line cannot reach the driver", err)
	return err == nil
}

// note tells the operator of something that the driver can work without. A nil error takes it back.
func (n *Node) note(what string, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if err == nil {
		delete(n.notes, what)
	} else if n.notes[what] == "" {
		n.log.Warn(what, "error", err)
		n.notes[what] = err.Error()
	}
}
