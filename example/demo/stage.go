package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/gpushare/gpushare/example/cudahog"
	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// stage is a cluster of one node, and a program that takes memory on its cards.
type stage struct {
	cluster  *rig.Cluster
	node     *rig.Node
	workload string
	signals  string // a folder in which any task can create files
}

func (s *stage) open(ctx context.Context, o options) (err error) {
	config := rig.NodeConfig{DevicePlugin: true, Prepare: s.buildCUDAWorkload}
	if o.metrics != "" {
		config.Plugin = "metrics_address = " + rig.Quote(o.metrics)
	}
	if why := whySimulate(o.simulated); why != "" {
		say("%s, so the demo uses two simulated RTX 4090s. Nomad, gpushare and its sandbox are real; "+
			"the cards and every figure from them are simulated.", why)
		card := simcard.RTX4090
		// The slow end of real cards, so that a busy machine still runs the victims into the burst.
		card.Linger = 1500 * time.Millisecond
		config.Cards = []simcard.Spec{card, card}
	} else {
		say("The demo uses this machine's real cards, and for a moment takes nearly all the free memory of one. " +
			"If other work is using them, press Ctrl-C and run: make demo ARGS=-simulated")
	}

	say("\nStarting a Nomad server and client on loopback...")
	if s.cluster, err = rig.Start(ctx, rig.Config{PreferredPort: o.port}); err != nil {
		return err
	}
	// A client that is half registered cannot be retired in order, and the start takes only seconds.
	starting, cancel := context.WithTimeout(context.WithoutCancel(ctx), patience)
	defer cancel()
	if s.node, err = s.cluster.StartNode(starting, config); err != nil {
		return err
	}
	say("Nomad's UI is at %s/ui", s.cluster.Address)
	return s.node.WaitDriver(ctx, "gpushare")
}

// whySimulate is empty if there are real cards to use.
func whySimulate(asked bool) string {
	if asked {
		return "You gave -simulated"
	}
	inventory, err := gpu.Open(control.DefaultNVMLLibrary, control.DefaultKinds).Discover()
	if err != nil || len(inventory.Cards) == 0 {
		return "This machine has no NVIDIA card to share (`sudo build/gpushare doctor` says why)"
	}
	return ""
}

func (s *stage) buildCUDAWorkload(n *rig.Node, config *rig.NodeConfig) (err error) {
	dir := filepath.Join(n.Dir, "workload")
	s.signals, config.HostPaths = filepath.Join(dir, "signals"), []string{dir + ":rw"}
	// The modes must hold whatever the umask.
	if err := errors.Join(os.MkdirAll(s.signals, 0o755), os.Chmod(dir, 0o755), os.Chmod(s.signals, 0o777|fs.ModeSticky)); err != nil {
		return err
	}
	s.workload, err = cudahog.Build(dir)
	return err
}

// signal is a path for the workload's steps `await` and `touch`.
func (s *stage) signal(name string) string { return filepath.Join(s.signals, name) }

// raise makes a folder, since that follows no link that a task has left in its place.
func (s *stage) raise(name string) error {
	if err := os.Mkdir(s.signal(name), 0o755); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

func (s *stage) close() error {
	var err error
	if s.node != nil {
		err = s.node.Close()
	}
	if s.cluster != nil {
		err = errors.Join(err, s.cluster.Close())
	}
	return err
}

const ownJob = `variable "use" {
  default = "1GiB"
}

job "mine" {
  type = "batch"
  group "mine" {
    restart {
      attempts = 0
    }
    reschedule {
      attempts = 0
    }
    task "work" {
      driver = "gpushare"
      config {
        command = %s
        args    = ["use", var.use, "sleep", "30s"]
        gpu {
          memory = "2GiB"
        }
      }
    }
  }
}
`

// invite prints commands that work as they stand, with nothing on PATH.
func (s *stage) invite() error {
	jobFile := filepath.Join(s.cluster.Dir, "mine.nomad.hcl")
	if err := errors.Join(os.WriteFile(jobFile, fmt.Appendf(nil, ownJob, rig.Quote(s.workload)), 0o644), os.Chmod(jobFile, 0o644)); err != nil {
		return err
	}
	var sudo []string
	if os.Getenv("SUDO_USER") != "" {
		sudo = []string{"sudo"}
	}
	heading("Your turn, in another terminal")
	say("Run a job that asks for 2 GiB and uses 1 GiB. Copy its file to start one of your own.")
	command(s.cluster.Nomad, "job", "run", "-address", s.cluster.Address, jobFile)
	say("Make it use 3 GiB, and see in the UI what it is told:")
	command(s.cluster.Nomad, "job", "run", "-address", s.cluster.Address, "-var", "use=3GiB", jobFile)
	say("See the cards, the queue and the verdicts (-watch keeps them fresh):")
	command(append(sudo, filepath.Join(s.cluster.PluginDir, "gpushare"), "status", "-state-dir", s.node.StateDir)...)
	say("\nNomad stays up at %s/ui until you press Ctrl-C.", s.cluster.Address)
	return nil
}
