package node

import (
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/launch"
	"github.com/gpushare/gpushare/internal/limiter"
	"github.com/gpushare/gpushare/internal/statefile"
	"github.com/gpushare/gpushare/internal/version"
)

// The node tries the limiter once for each version of NVIDIA's driver and of gpushare.
// The try takes a context on a card, so it runs on the booking of the first task that needs it.

// tryWithin is how long tasks wait for the answer.
const tryWithin = 10 * time.Second

// trials holds the latest try.
type trials struct {
	mu   sync.Mutex
	last *trial
}

type trial struct {
	versions string
	began    time.Time
	// err may be read once done is closed.
	done chan struct{}
	err  error
}

// passedTrial is kept in state_dir. A failure is not, so that a restart of the agent tries again.
type passedTrial struct {
	Version  int    `json:"version"`
	Versions string `json:"versions"`
}

func (n *Node) machine() launch.Machine {
	return launch.Machine{NVMLLibrary: n.config.NVMLLibrary, DevRoot: n.config.DevRoot, DriverVersion: n.layout.Load().DriverVersion, HostPaths: n.config.HostPaths, HostDevices: n.config.HostDevices}
}

// awaitTrial is nil if the limiter works on this node.
func (t *Task) awaitTrial() error {
	tr := t.node.trialFor(t)
	select {
	case <-tr.done:
	case <-time.After(time.Until(tr.began.Add(tryWithin))):
	case <-t.stopped.Done():
	}
	select {
	case <-tr.done:
		return tr.err
	default:
		return errTryIsSlow
	}
}

// trialFor returns the try for the versions that run now, and starts it if need be.
func (n *Node) trialFor(t *Task) *trial {
	machine := n.machine()
	versions := fmt.Sprintf("NVIDIA %s, gpushare %s (%s)", machine.DriverVersion, version.Number, limiter.Build())
	n.trials.mu.Lock()
	defer n.trials.mu.Unlock()
	if last := n.trials.last; last != nil && last.versions == versions {
		return last
	}
	tr := &trial{versions: versions, began: time.Now(), done: make(chan struct{})}
	n.trials.last = tr
	path := filepath.Join(n.config.StateDir, "limiter.json")
	if passed, _ := statefile.Read[passedTrial](path); passed.Versions == versions { // without it, the node tries again
		n.noteTrial(tr)
		return tr
	}
	probe := launch.Probe{Machine: machine, Dir: filepath.Join(n.config.StateDir, "try-"+keyOf(n.config.StateDir))}
	// The watchdog must not take the probe for a foreign program, nor count it in the task's peak.
	watch := n.watchdog.Watch(enforcer.Tenant{Task: t.who(), Grant: t.Grant, Pids: n.host.Cgroup(probe.Cgroup()).Pids, Kill: func() {}})
	card := n.card(t.Grant.Cards[0]).Hardware
	go func() {
		err := n.host.TryLimiter(probe, card)
		watch.End()
		if err == nil {
			_ = n.host.WriteFile(path, passedTrial{formatVersion, versions}) // or the next driver tries again
		} else {
			tr.err = errTryFailed(err)
		}
		n.trials.mu.Lock()
		defer n.trials.mu.Unlock()
		if errors.Is(err, launch.ErrUntried) && n.trials.last == tr {
			n.trials.last = nil
		}
		n.noteTrial(tr)
	}()
	return tr
}

// noteTrial tells the waiting tasks, the cluster and the operator.
func (n *Node) noteTrial(tr *trial) {
	defer close(tr.done)
	if errors.Is(tr.err, launch.ErrUntried) {
		return
	}
	n.log.Info("tried the limiter", "versions", tr.versions, "error", tr.err)
	n.inventory.SetTrial(errNoLimiterForTasks(tr.err))
}

// limiterIsOn is false in report mode, where nothing may hold a task back.
func (c Config) limiterIsOn() bool { return c.Limiter && !c.Watchdog.ReportOnly }
