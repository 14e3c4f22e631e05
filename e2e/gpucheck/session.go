package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gpushare/gpushare/e2e/internal/lab"
	"github.com/gpushare/gpushare/example/cudahog"
	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/rig"
	"github.com/gpushare/gpushare/internal/size"
)

// The agent runs on its defaults, which these repeat.
const (
	runsPerCard               = 4
	tolerance        size.MiB = 256
	contextAllowance size.MiB = 512
)

// slack covers what a real card adds to an allocation, and the drift of an idle one.
const slack size.MiB = 128

// secondPool has the second card, so that all other tasks meet on the first.
const secondPool = "second"

type options struct {
	// rig.KitDir has both workloads, as compile leaves them.
	rig       rig.Config
	simulated bool
	python    string
}

// session is one agent on real or simulated cards. Only the workload differs between the two.
type session struct {
	options
	cluster *rig.Cluster
	node    *rig.Node

	nvml      *gpu.Library
	inventory gpu.Inventory
	// cards are the one or two in use, and idle is what each had on it at the start.
	cards []gpu.Card
	idle  []size.MiB
	// room is what the first card can give, and contextCost what the workload takes its context to cost.
	room, contextCost size.MiB

	// dir is where tasks find scripts and signals, at the same path.
	dir, workload string
	interpreter   interpreter
	// env is what tasks need of this program's environment.
	env map[string]string

	signals   int
	sawDoctor bool
	logRead   int
	// jobs and foreigners belong to the current check.
	jobs       []lab.Job
	foreigners []*exec.Cmd
}

func (s *session) open(ctx context.Context) (_ string, err error) {
	if s.cluster, err = rig.Start(ctx, s.rig); err != nil {
		return "", err
	}
	config := rig.NodeConfig{Client: lab.RoomyClient, Prepare: func(n *rig.Node, c *rig.NodeConfig) error { return s.prepare(ctx, n, c) }}
	if s.simulated {
		limiting := simcard.RTX4090
		limiting.HardLimits = true
		config.Cards = []simcard.Spec{simcard.RTX4090, limiting}
	}
	if s.node, err = s.cluster.StartNode(ctx, config); err != nil {
		return "", err
	}
	if err := s.node.WaitDriver(ctx, "gpushare"); err != nil {
		return "", err
	}
	status, err := lab.AwaitStatus(ctx, s.node, "readings of the cards", func(status control.Status) bool {
		return len(status.Cards) == len(s.cards) && !slices.ContainsFunc(status.Cards, func(c control.Card) bool { return !c.Readable })
	})
	if err != nil {
		return "", err
	}
	for _, c := range status.Cards {
		if c.Usable-c.Room > 2*size.GiB {
			return "", fmt.Errorf("card %d has %s in use: the checks fill the cards, so stop what runs on them", c.Index, c.Used)
		}
		s.idle = append(s.idle, c.Used)
	}
	s.room, s.contextCost = status.Cards[0].Room, cudahog.Context
	return fmt.Sprintf("Nomad runs the driver on %d of %d cards; the first has room for %s", len(s.cards), len(s.inventory.Cards), s.room), nil
}

// prepare fits the agent's config to the machine.
func (s *session) prepare(ctx context.Context, n *rig.Node, config *rig.NodeConfig) (err error) {
	s.dir = filepath.Join(n.Dir, "check")
	if err := os.CopyFS(s.dir, scripts); err != nil {
		return err
	}
	if err := os.Chmod(s.dir, 0o777|os.ModeSticky); err != nil {
		return err
	}
	library := control.DefaultNVMLLibrary
	if s.simulated {
		library, s.workload = n.Sim.Library(), n.Sim.Workload()
	} else if s.workload, err = copyProgram(filepath.Join(s.rig.KitDir, "cudahog"), s.dir); err != nil {
		return err
	}
	s.nvml = gpu.Open(library)
	if s.inventory, err = s.nvml.Discover(); err != nil {
		return fmt.Errorf("%w; with no card, -simulated tests the bundle itself", err)
	}
	if len(s.inventory.Cards) == 0 {
		return fmt.Errorf("NVML shows no card that can be shared: %s", strings.Join(s.inventory.Notes, "; "))
	}
	s.cards = s.inventory.Cards[:min(2, len(s.inventory.Cards))]
	var ignored []string
	for _, c := range s.inventory.Cards[len(s.cards):] {
		ignored = append(ignored, c.UUID)
	}
	config.Plugin = fmt.Sprintf("ignored_gpu_ids = %s\n", rig.List(ignored...))
	if len(s.cards) > 1 {
		config.Plugin += fmt.Sprintf("pool {\nname = %q\ncards = [%q]\n}\n", secondPool, s.cards[1].UUID)
	}
	if s.simulated {
		config.Plugin += fmt.Sprintf("cdi_spec_dirs = [%q]\n", n.Dir)
		if err := writeSimulatedCDI(n.Dir, s.cards[0].UUID); err != nil {
			return err
		}
	}
	// Container images often name the NVIDIA driver's libraries only in these.
	s.env = map[string]string{}
	for _, name := range []string{"PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "CUDA_HOME", "CUDA_PATH"} {
		if value := os.Getenv(name); value != "" {
			s.env[name] = value
		}
	}
	s.interpreter = findPython(ctx, s.python)
	needed := slices.Concat(s.interpreter.Folders, filepath.SplitList(s.env["LD_LIBRARY_PATH"]), []string{s.env["CUDA_HOME"], s.env["CUDA_PATH"]})
	config.HostPaths = append(unseenFolders(needed), s.dir+":rw")
	return nil
}

func copyProgram(from, dir string) (string, error) {
	program, err := os.ReadFile(from)
	if err != nil {
		return "", err
	}
	to := filepath.Join(dir, filepath.Base(from))
	return to, os.WriteFile(to, program, 0o755)
}

// unseenFolders keeps the folders that exist and that a task would not see anyway.
func unseenFolders(folders []string) []string {
	system := []string{"/bin", "/etc", "/lib", "/lib64", "/sbin", "/usr"}
	var unseen []string
	for _, folder := range slices.Sorted(slices.Values(folders)) {
		folder = filepath.Clean(folder)
		inside := func(parent string) bool { return strings.HasPrefix(folder+"/", parent+"/") }
		info, err := os.Stat(folder)
		if err == nil && info.IsDir() && filepath.IsAbs(folder) && folder != "/" && !slices.ContainsFunc(slices.Concat(system, unseen), inside) {
			unseen = append(unseen, folder)
		}
	}
	return unseen
}

// reset removes what the last check left, and waits for idle cards.
func (s *session) reset(ctx context.Context) error {
	s.endForeigners()
	if err := errors.Join(s.node.Purge(ctx), s.node.Control.SetRunsPerCard(fingerprint.DefaultPool, runsPerCard)); err != nil {
		return err
	}
	s.jobs = nil
	ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	_, err := lab.AwaitStatus(ctx, s.node, "idle cards", func(status control.Status) bool {
		for i, c := range status.Cards {
			if len(c.Holders) > 0 || c.Used > s.idle[i]+slack {
				return false
			}
		}
		return true
	})
	return err
}

func (s *session) endForeigners() {
	for _, cmd := range s.foreigners {
		_, _ = cmd.Process.Kill(), cmd.Wait() // it may have ended
	}
	s.foreigners = nil
}

func (s *session) close() (err error) {
	s.endForeigners()
	if s.node != nil {
		err = s.node.Close()
	}
	if s.cluster != nil {
		err = errors.Join(err, s.cluster.Close())
	}
	return err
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

// job runs a program with these lines in its gpu block.
func (s *session) job(gpuLines, command string, args ...string) rig.Job {
	j := lab.Sharing(gpuLines)
	j.Config += fmt.Sprintf("command = %s\nargs = %s\n", rig.Quote(command), rig.List(args...))
	// The pages of CUDA's libraries count toward the task that reads them first.
	j.RAM = 8192
	j.Task += "env {\n"
	for _, name := range slices.Sorted(maps.Keys(s.env)) {
		j.Task += name + " = " + rig.Quote(s.env[name]) + "\n"
	}
	j.Task += "}\n"
	return j
}

func (s *session) submit(ctx context.Context, j rig.Job) (lab.Job, error) {
	job, err := lab.Submit(ctx, s.node, j)
	if err == nil {
		s.jobs = append(s.jobs, job)
	}
	return job, err
}

// start submits so many runs of the workload.
func (s *session) start(ctx context.Context, count int, gpuLines, steps string, args ...any) (lab.Job, error) {
	j := s.job(gpuLines, s.workload, s.steps(steps, args...)...)
	j.Count = count
	return s.submit(ctx, j)
}

// startReady is start, and waits until one run has stamped "ready".
func (s *session) startReady(ctx context.Context, count int, gpuLines, steps string, args ...any) (lab.Job, error) {
	job, err := s.start(ctx, count, gpuLines, steps, args...)
	if err == nil {
		_, err = job.Said(ctx, "ready", 1)
	}
	return job, err
}

// foreign runs the workload on the first card, outside Nomad, and returns once it has that much memory.
func (s *session) foreign(ctx context.Context, amount size.MiB) (*exec.Cmd, error) {
	steps := s.steps("use %dMiB say ready forever", amount)
	cmd := exec.Command(s.workload, steps...)
	cmd.Env = append(os.Environ(), "CUDA_VISIBLE_DEVICES="+s.cards[0].UUID)
	if s.simulated {
		cmd = s.node.Sim.Card(0).Command(steps...)
	}
	log, err := os.Create(s.signal())
	if err != nil {
		return nil, err
	}
	cmd.Stdout, cmd.Stderr = log, log
	if err := errors.Join(cmd.Start(), log.Close()); err != nil {
		return nil, err
	}
	s.foreigners = append(s.foreigners, cmd)
	var output []byte
	err = rig.Poll(ctx, func() (err error) {
		if output, err = os.ReadFile(log.Name()); err == nil && !strings.HasSuffix(string(output), "\n") {
			return errors.New("the workload printed nothing")
		}
		return err
	})
	if err == nil && string(output) != "ready\n" {
		err = fmt.Errorf("the workload fails even outside Nomad, as root: %s", output)
	}
	return cmd, err
}

// awaitLoad waits for so many holders of the first card, and so many waiters.
func (s *session) awaitLoad(ctx context.Context, holders, waiters int) (control.Status, error) {
	return lab.AwaitStatus(ctx, s.node, fmt.Sprintf("%d holders and %d waiters", holders, waiters), func(status control.Status) bool {
		return len(status.Cards[0].Holders) == holders && len(status.Queue) == waiters
	})
}

// failsWith requires a job of one allocation to fail with a message that starts with these words.
func failsWith(ctx context.Context, job lab.Job, words string) (rig.Alloc, error) {
	allocs, err := job.Ended(ctx)
	if err != nil {
		return rig.Alloc{}, err
	}
	if _, message := allocs[0].Exit(); !strings.HasPrefix(message, words) {
		return allocs[0], fmt.Errorf("job %s ended with %q, not %q", job.ID, message, words)
	}
	return allocs[0], nil
}
