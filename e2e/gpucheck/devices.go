package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// onAnotherNode keeps a check's config away from the other checks. The first node is idle meanwhile.
func (s *session) onAnotherNode(ctx context.Context, config rig.NodeConfig, check func(*rig.Node) (string, error)) (string, error) {
	node, err := s.cluster.StartNode(ctx, config)
	if err != nil {
		return "", err
	}
	seen, err := check(node)
	return seen, errors.Join(err, node.Close())
}

// outputOn runs a job to its end. Its output is in the error too, as the node may be gone before any diagnosis.
func outputOn(ctx context.Context, node *rig.Node, j rig.Job, meanwhile func(lab.Job) error) (string, error) {
	job, err := lab.Submit(ctx, node, j)
	if err != nil {
		return "", err
	}
	if err = meanwhile(job); err == nil {
		_, err = job.Succeeded(ctx)
	}
	allocs, _ := job.Allocs(context.WithoutCancel(ctx))
	var output string
	for _, a := range allocs {
		output += job.Output(a)
	}
	if err != nil {
		return "", fmt.Errorf("%w; its output: %s", err, lastLines(output, 5))
	}
	return output, nil
}

func saying(ctx context.Context, label string) func(lab.Job) error {
	return func(job lab.Job) error { _, err := job.Said(ctx, label, 1); return err }
}

// otherDrivers reserves the last card, which CUDA would not take by itself.
func (s *session) otherDrivers(ctx context.Context) (string, error) {
	config := s.nodeConfig()
	config.DevicePlugin, config.Drivers = true, []string{"exec", "raw_exec"}
	// Volumes, as Nomad's default chroot is a copy of /usr.
	config.Client += "chroot_env { \"/etc/passwd\" = \"/etc/passwd\" }\n"
	var volumes, mounts string
	for i, shown := range slices.Concat([]string{"/usr", "/lib", "/lib64", "/etc/ld.so.cache"}, config.HostPaths) {
		path, writable := strings.CutSuffix(shown, ":rw")
		if _, err := os.Stat(path); err == nil {
			config.Client += fmt.Sprintf("host_volume \"v%d\" { path = %q }\n", i, path)
			volumes += fmt.Sprintf("volume \"v%d\" {\ntype = \"host\"\nsource = \"v%[1]d\"\n}\n", i)
			mounts += fmt.Sprintf("volume_mount {\nvolume = \"v%d\"\ndestination = %q\nread_only = %t\n}\n", i, path, !writable)
		}
	}
	last := len(s.cards) - 1
	return s.onAnotherNode(ctx, config, func(node *rig.Node) (string, error) {
		if err := errors.Join(node.WaitDriver(ctx, "exec"), node.WaitDevices(ctx, len(s.cards))); err != nil {
			return "", err
		}
		for _, driver := range config.Drivers {
			seen := s.signal()
			j := rig.Job{Driver: driver, RAM: 256, Resources: fmt.Sprintf("memory_max = 8192\ndevice \"gpushare/%s/%s\" { count = 1 }", []string{"gib", secondPool + "-gib"}[last], s.cards[last].UUID)}
			j.Config = fmt.Sprintf("command = %q\nargs = %s", s.cudahog, rig.List(slices.Concat(cudaSteps, []string{"await", seen})...))
			j.Task = "env {\n" + s.libraryVariables(driver) + "}\n"
			if driver == "exec" {
				j.Group, j.Task = volumes, j.Task+mounts
			}
			output, err := outputOn(ctx, node, j, func(job lab.Job) error {
				if _, err := job.Said(ctx, "ran", 1); err != nil {
					return err
				}
				_, err := lab.AwaitStatus(ctx, node, "its use of the card that it reserved", func(status control.Status) bool {
					return slices.ContainsFunc(status.Cards[last].Holders, func(h control.Holder) bool { return h.Driver == driver && h.Used != nil && *h.Used > 0 })
				})
				return errors.Join(err, os.WriteFile(seen, nil, 0o644))
			})
			if err != nil {
				return "", fmt.Errorf("under %s: %w", driver, err)
			} else if !strings.HasPrefix(output, "cards 1\n") {
				return "", fmt.Errorf("under %s, CUDA should see one card: %s", driver, output)
			}
		}
		return fmt.Sprintf("under exec and raw_exec, CUDA saw only card %d of %d, and ran a kernel there", s.cards[last].Index, len(s.inventory.Cards)), nil
	})
}

// libraryVariables are lines for the env block of another driver's task, to which gpushare gives no libraries.
func (s *session) libraryVariables(driver string) string {
	if !s.simulated {
		return "LD_LIBRARY_PATH = " + rig.Quote(os.Getenv("LD_LIBRARY_PATH")) + "\n"
	}
	lines := "LD_LIBRARY_PATH = " + rig.Quote(s.sim.LibraryDir()) + "\n"
	if driver == "raw_exec" {
		lines += "SIMCARD_WITHOUT_NODES = \"1\"\n"
	}
	return lines
}

// hostDevices only opens the nodes, which sends nothing.
func (s *session) hostDevices(ctx context.Context) (string, error) {
	const pattern = "/dev/infiniband/uverbs*"
	nodes, _ := filepath.Glob(pattern)
	if s.simulated || len(nodes) == 0 {
		return "", skipped("it needs a real card and " + pattern)
	}
	config := s.nodeConfig()
	config.Plugin += "host_devices = " + rig.List(pattern) + "\n"
	return s.onAnotherNode(ctx, config, func(node *rig.Node) (string, error) {
		const script = `for node; do : <>"$node" && cat /sys/class/infiniband_verbs/$(basename $node)/ibdev || exit; done; echo memlock $(ulimit -l)`
		output, err := outputOn(ctx, node, s.job("", "/bin/sh", append([]string{"-c", script, "sh"}, nodes...)...), saying(ctx, "memlock"))
		return fmt.Sprintf("a task opened %d nodes, and found in /sys: %s (KiB)", len(nodes), strings.Join(strings.Fields(output), " ")), err
	})
}

// nvenc tries each card in a task that sees only that one.
func (s *session) nvenc(ctx context.Context) (string, error) {
	ffmpeg, err := exec.LookPath("ffmpeg")
	if s.simulated || err != nil || len(unseenFolders([]string{filepath.Dir(ffmpeg)})) > 0 {
		return "", skipped("it needs a real card, and an ffmpeg under /usr")
	}
	encode := strings.Fields("-nostdin -v error -f lavfi -i testsrc=duration=1:size=640x480 -pix_fmt yuv420p -c:v h264_nvenc -f null -")
	for i, card := range s.cards {
		if output, err := s.outputOf(ctx, "env", slices.Concat([]string{"CUDA_VISIBLE_DEVICES=" + card.UUID, ffmpeg}, encode)...); err != nil {
			return "", skipped(fmt.Sprintf("card %d does not encode outside Nomad either: %s", card.Index, lastLines(output, 1)))
		}
		job, err := s.submit(ctx, s.job([]string{"", fmt.Sprintf("pool = %q", secondPool)}[i], ffmpeg, encode...))
		if err == nil {
			_, err = job.Succeeded(ctx)
		}
		if err != nil {
			return "", fmt.Errorf("with driver %s, card %d encodes outside Nomad, but not in a task: %w", s.inventory.DriverVersion, card.Index, err)
		}
	}
	return fmt.Sprintf("with driver %s, ffmpeg encoded in a task on each of %d of the %d cards", s.inventory.DriverVersion, len(s.cards), len(s.inventory.Cards)), nil
}
