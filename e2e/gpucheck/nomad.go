package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// secondPool has the second card, so that all other tasks meet on the first.
const secondPool = "second"

// startNomad also tries a task, so that a machine with no working sandbox fails once and not in every check.
func (s *session) startNomad(ctx context.Context) (_ string, err error) {
	if s.noNomad != nil {
		return "", s.noNomad
	}
	if s.cluster, err = rig.Start(ctx, s.rig); err != nil {
		return "", err
	}
	if s.node, err = s.cluster.StartNode(ctx, s.nodeConfig()); err != nil {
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
	s.note("status", status)
	for i, c := range status.Cards {
		if s.cards[i].Unified {
			s.idle[i] = c.Used // the driver's figure leaves the host out
		}
		if !c.Healthy {
			return "", fmt.Errorf("card %d is unhealthy: %s", c.Index, c.Problem)
		}
	}
	s.room = status.Cards[0].Room
	job, err := s.start(ctx, 1, "", "stamp ran")
	if err == nil {
		_, err = job.Succeeded(ctx)
	}
	if err != nil {
		return "", fmt.Errorf("no task can run here: %s", strings.Join(strings.Fields(err.Error()), " "))
	}
	return fmt.Sprintf("Nomad runs the driver on %d of %d cards; the first has room for %s", len(s.cards), len(s.inventory.Cards), s.room), nil
}

// cdiDir is the agent's only folder of CDI specs. It is empty but for one check.
func (s *session) cdiDir() string { return filepath.Join(s.dir, "cdi") }

func (s *session) nodeConfig() rig.NodeConfig {
	var ignored []string
	for _, c := range s.inventory.Cards[len(s.cards):] {
		ignored = append(ignored, c.UUID)
	}
	needed := slices.Concat(s.interpreter.Folders, filepath.SplitList(os.Getenv("LD_LIBRARY_PATH")), []string{os.Getenv("CUDA_HOME"), os.Getenv("CUDA_PATH")})
	config := rig.NodeConfig{
		Client: lab.RoomyClient, HostPaths: append(unseenFolders(needed), s.dir+":rw"),
		Plugin: fmt.Sprintf("parking = true\nignored_gpu_ids = %s\ncdi_spec_dirs = [%q]\n", rig.List(ignored...), s.cdiDir()),
	}
	if len(s.cards) > 1 {
		config.Plugin += fmt.Sprintf("pool {\nname = %q\ncards = [%q]\n}\n", secondPool, s.cards[1].UUID)
	}
	if s.allowance != "" {
		config.Plugin += fmt.Sprintf("watchdog {\ncontext_allowance = %q\n}\n", s.allowance)
	}
	if s.simulated {
		config.Plugin += fmt.Sprintf("nvml_library = %q\ndev_root = %q\n", s.sim.Library(), s.sim.DevRoot())
	}
	return config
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
