package main

// These checks are for a part whose memory is the host's. None goes near the host's reserve, since running out can hang it.

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

const (
	ownMemory = skipped("the card has memory of its own")
	wouldHang = skipped("it fills the card, which can hang a host with unified memory")
)

// notOnUnified are the checks that such a part must be spared, or cannot pass.
var notOnUnified = map[string]skipped{
	"limiter-wait": wouldHang, "rerun": wouldHang, "rerun-foreign": wouldHang,
	"park":       "parking frees nothing on a part with unified memory",
	"attributes": "nvidia-smi gives no total for a part with unified memory",
}

func (s *session) unified() bool { return len(s.cards) > 0 && s.cards[0].Unified }

// simulateGB10 replaces /proc/meminfo, in the mount namespace that this program has made for itself.
func (s *session) simulateGB10(kit *simcard.Kit) (err error) {
	if s.noNomad != nil {
		return fmt.Errorf("a simulated GB10 needs a mount namespace: %w", s.noNomad)
	}
	if s.sim, err = kit.NewNode(filepath.Join(s.dir, "simcard"), simcard.GB10); err != nil {
		return err
	}
	s.library, s.workload = s.sim.Library(), s.sim.Workload()
	if s.host, err = s.sim.Card(0).NewHost(); err != nil {
		return err
	}
	return errors.Join(s.host.Set(3*size.GiB, 60*size.GiB), os.NewSyscallError("mount", unix.Mount(s.host.Path(), "/proc/meminfo", "", unix.MS_BIND, "")))
}

// settleHost takes the host's use anew once it has stood still for longer than memory lingers. It never comes back to the same figure.
func (s *session) settleHost(ctx context.Context) error {
	var since time.Time
	return rig.Poll(ctx, func() error {
		used, err := s.nvml.Used(s.cards[0].UUID)
		if since.IsZero() || max(used-s.idle[0], s.idle[0]-used) > slack {
			s.idle[0], since = used, time.Now()
		}
		if err == nil && time.Since(since) < model.LongestLinger {
			return errors.New("the host's memory keeps moving: stop what else runs on it")
		}
		return err
	})
}

// unifiedMemory holds the part to what the watchdog goes by: MemAvailable falls by what NVML lists.
func (s *session) unifiedMemory(ctx context.Context) (string, error) {
	if !s.unified() {
		return "", ownMemory
	}
	asked := min(4*size.GiB, s.share())
	p, err := s.foreign(ctx, asked)
	if err != nil {
		return "", err
	}
	var listed, fell size.MiB
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	err = rig.Poll(ctx, func() error {
		listing, err := s.nvml.List(s.cards[0].UUID, false)
		if err != nil {
			return err
		}
		if i := slices.IndexFunc(listing.Processes, func(l gpu.Process) bool { return l.PID == p.pid }); i >= 0 {
			listed = listing.Processes[i].Used
		}
		// The process has RAM too, for CUDA's libraries.
		if fell = listing.After - s.idle[0]; fell < max(asked, listed)-margin || fell > max(asked, listed)+2*margin {
			return fmt.Errorf("a process took %s and NVML lists %s, but MemAvailable fell by %s, so a burst may be seen late, or the host's use misjudged", asked, listed, fell)
		}
		return nil
	})
	s.note("listed_mib", listed)
	s.note("available_fell_mib", fell)
	return fmt.Sprintf("a process took %s: NVML lists %s, and MemAvailable fell by %s", asked, listed, fell), err
}

// unifiedShare has a 2 GiB task take 9,000 MiB with the limiter and without.
func (s *session) unifiedShare(ctx context.Context) (string, error) {
	const share, burst = `memory = "2GiB"`, 9000
	switch {
	case !s.unified():
		return "", ownMemory
	case s.room < 2*burst:
		return "", wouldHang
	}
	job, err := s.submit(ctx, s.job(share, s.cudahog, strings.Fields(fmt.Sprintf("need plain 512MiB alloc plain %dMiB", burst))...))
	if err != nil {
		return "", err
	}
	allocs, err := job.Succeeded(ctx)
	if err != nil {
		return "", err
	}
	answers, err := job.Said(ctx, "plain", 2)
	if err != nil || answers[1] != fmt.Sprint(burst, ": 2") {
		return "", errors.Join(fmt.Errorf("the limiter did not refuse %d MiB: %s", burst, job.Output(allocs[0])), err)
	}
	if job, err = s.start(ctx, 1, underCaps+share, "use %dMiB sleep 15s", burst); err != nil {
		return "", err
	}
	if _, err := failsWith(ctx, job, "GPU "); err != nil {
		return "", err
	}
	_, err = lab.AwaitStatus(ctx, s.node, "the hog's memory to be free", func(status control.Status) bool { return status.Cards[0].Room >= s.room-margin })
	return fmt.Sprintf("a 2 GiB task ran, was refused %d MiB, and was ended when it took that without the limiter", burst), err
}
