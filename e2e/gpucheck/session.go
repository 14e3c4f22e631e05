package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// The agent runs on its defaults, which these repeat, but with parking on.
const (
	runsPerCard          = 4
	tolerance   size.MiB = 256
)

const (
	// slack covers what a real card adds to an allocation, and the drift of an idle one.
	slack size.MiB = 128
	// margin is for sizes near the whole card, or for a context whose cost was only guessed.
	margin size.MiB = 512
)

type options struct {
	// rig.KitDir has the programs that compile leaves.
	rig       rig.Config
	simulated bool
	gb10      bool
	python    string
	// allowance is the agent's watchdog.context_allowance, if set.
	allowance string
	// limit bounds the run. If set, each replaces the checks' own limits.
	limit, each time.Duration
	// noNomad says why this machine cannot run Nomad.
	noNomad error
}

// session is one run on real or simulated cards. Only the workload differs between the two.
type session struct {
	options
	// dir is where tasks find scripts and signals, at the same path.
	dir, library string
	// On a real card the workload is cudahog. The limiter's checks run cudahog on either.
	workload, cudahog string
	sim               *simcard.Node
	host              *simcard.Host
	interpreter       interpreter

	// The check "cards" sets these.
	nvml      *gpu.Library
	inventory gpu.Inventory
	// cards are the one or two in use, and idle is what each had on it at the start.
	cards []gpu.Card
	idle  []size.MiB
	// room is what the first card can give, and contextCost what the workload takes its context to cost.
	room, contextCost size.MiB

	// The check "set-up" sets these.
	cluster *rig.Cluster
	node    *rig.Node

	// The check "limiter" sets this.
	contextAllowance size.MiB

	signals   int
	sawDoctor bool
	logRead   int
	// These belong to the current check.
	jobs      []lab.Job
	processes []*process
	facts     sync.Map
}

// open lays out the files. It asks nothing of the cards.
func (s *session) open(ctx context.Context) (_ string, err error) {
	if s.dir, err = os.MkdirTemp("", "check"); err != nil {
		return "", err
	}
	if err := errors.Join(os.Chmod(s.dir, 0o777|os.ModeSticky), os.CopyFS(s.dir, scripts)); err != nil {
		return "", err
	}
	s.interpreter = findPython(ctx, s.python)
	if s.cudahog, err = copyProgram(filepath.Join(s.rig.KitDir, "cudahog"), s.dir); err != nil || !s.simulated {
		s.library, s.workload = control.DefaultNVMLLibrary, s.cudahog
		return "", err
	}
	kit, err := simcard.OpenKit(s.rig.KitDir)
	if err != nil {
		return "", err
	}
	if s.gb10 {
		return "", s.simulateGB10(kit)
	}
	limiting := simcard.H100
	limiting.HardLimits = true
	if s.sim, err = kit.NewNode(filepath.Join(s.dir, "simcard"), simcard.H100, limiting); err != nil {
		return "", err
	}
	s.library, s.workload = s.sim.Library(), s.sim.Workload()
	return "", nil
}

func copyProgram(from, dir string) (string, error) {
	program, err := os.ReadFile(from)
	if err != nil {
		return "", err
	}
	to := filepath.Join(dir, filepath.Base(from))
	return to, os.WriteFile(to, program, 0o755)
}

// reset removes what the last check left, and waits for idle cards.
func (s *session) reset(ctx context.Context) error {
	s.endProcesses()
	if s.node != nil {
		if err := errors.Join(s.node.Purge(ctx), s.node.Control.SetRunsPerCard(model.DefaultPool, runsPerCard)); err != nil {
			return err
		}
		s.jobs = nil
		_, err := lab.AwaitStatus(ctx, s.node, "idle cards", func(status control.Status) bool {
			for i, c := range status.Cards {
				if c.Booked > 0 || c.Used > s.idle[i]+slack {
					return false
				}
			}
			return true
		})
		return err
	}
	if len(s.idle) == 0 {
		return nil
	}
	if s.unified() {
		return s.settleHost(ctx)
	}
	return rig.Poll(ctx, func() error {
		used, err := s.nvml.Used(s.cards[0].UUID)
		if used > s.idle[0]+slack {
			return fmt.Errorf("the card still has %s in use", used)
		}
		return err
	})
}

func (s *session) close(context.Context) (_ string, err error) {
	s.endProcesses()
	if s.node != nil {
		err = s.node.Close()
	}
	if s.cluster != nil {
		err = errors.Join(err, s.cluster.Close())
	}
	if s.host != nil {
		err = errors.Join(err, s.host.Close())
	}
	if s.sim != nil {
		err = errors.Join(err, s.sim.Close())
	}
	return "", errors.Join(err, os.RemoveAll(s.dir))
}

// share is the default share of the first card.
func (s *session) share() size.MiB { return s.room / runsPerCard }

// signal returns a path that no step has touched.
func (s *session) signal() string {
	s.signals++
	return filepath.Join(s.dir, fmt.Sprint("signal-", s.signals))
}

// steps are the workload's arguments. Write a size as %dMiB.
func (s *session) steps(format string, args ...any) []string {
	steps := fmt.Sprintf(format, args...)
	if !s.simulated {
		steps = fmt.Sprintf("context %dMiB %s", s.contextCost, steps)
	}
	return strings.Fields(steps)
}

// onCard is the workload on the first card, outside Nomad.
func (s *session) onCard(steps ...string) *exec.Cmd {
	if s.simulated {
		return s.sim.Card(0).Command(steps...)
	}
	cmd := exec.Command(s.workload, steps...)
	cmd.Env = append(os.Environ(), "CUDA_VISIBLE_DEVICES="+s.cards[0].UUID)
	return cmd
}

// foreign starts that workload, and returns once it has so much memory.
func (s *session) foreign(ctx context.Context, amount size.MiB) (*process, error) {
	p, err := s.spawn(s.onCard(s.steps("use %dMiB stamp ready forever", amount)...))
	if err == nil {
		_, err = p.said(ctx, "ready")
	}
	return p, err
}
