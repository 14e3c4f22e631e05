package main

// These checks hold the card to what gpushare assumes of it.

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gpushare/gpushare/example/cudahog"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// findCards reads the cards as the driver will.
func (s *session) findCards(ctx context.Context) (string, error) {
	s.nvml = gpu.Open(s.library, control.DefaultKinds)
	// The driver too asks again, and all that follows would be lost to one slow answer.
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	err := rig.Poll(ctx, func() (err error) {
		if s.inventory, err = s.nvml.Discover(); err != nil {
			return fmt.Errorf("%w; with no card, -simulated tests the bundle itself", err)
		}
		s.inventory.Choose(func(gpu.Card) bool { return false }, "/dev", nil)
		if len(s.inventory.Cards) == 0 {
			return fmt.Errorf("NVML shows no card that can be shared: %s", strings.Join(s.inventory.Notes, " "))
		}
		return nil
	})
	s.note("inventory", s.inventory)
	if err != nil {
		return "", err
	}
	s.cards = s.inventory.Cards[:min(2, len(s.inventory.Cards))]
	for _, c := range s.cards {
		used, err := s.nvml.Used(c.UUID)
		if err != nil {
			return "", err
		}
		if used > 2*size.GiB {
			return "", fmt.Errorf("card %d has %s in use: the checks fill the cards, so stop what runs on them", c.Index, used)
		}
		s.idle = append(s.idle, used)
	}
	first := s.cards[0]
	s.room, s.contextCost = first.Total-first.Reserve-s.idle[0], cudahog.Context
	return fmt.Sprintf("the first is %s: %s, with %s reserved and %s in use", first.Model, first.Total, first.Reserve, max(0, s.idle[0])), nil
}

func (s *session) attributes(ctx context.Context) (string, error) {
	node, err := s.node.Node(ctx)
	if err != nil {
		return "", err
	}
	var told []string
	for _, c := range s.cards {
		if c.IsInstance() {
			return "", skipped("nvidia-smi --query-gpu does not describe MIG instances")
		}
		want, err := s.smi(ctx, c)
		if err != nil {
			return "", err
		}
		card := fmt.Sprintf("gpushare.card.%d.", c.Index)
		for i, key := range []string{"unique." + card + "uuid", "driver." + card + "model", "driver." + card + "memory_mib",
			"driver." + card + "compute_capability", "driver.gpushare.driver_version"} {
			if got := node.Attributes[key]; got != want[i] && !roundedApart(got, want[i]) {
				return "", fmt.Errorf("%s is %q, but nvidia-smi says %q", key, got, want[i])
			}
		}
		told = append(told, strings.Join(want[1:], ", "))
	}
	return "as the cards are: " + strings.Join(told, "; "), nil
}

// roundedApart reports whether two figures in MiB could be the same number of bytes.
func roundedApart(a, b string) bool {
	x, errX := strconv.Atoi(a)
	y, errY := strconv.Atoi(b)
	return errX == nil && errY == nil && max(x-y, y-x) == 1
}

// smi gives a card's UUID, model, memory, compute capability and driver version.
func (s *session) smi(ctx context.Context, c gpu.Card) ([]string, error) {
	if s.simulated {
		spec := s.sim.Card(c.Index)
		return []string{spec.UUID, spec.Model, fmt.Sprint(int64(spec.Total)), fmt.Sprintf("%d.%d", spec.Capability[0], spec.Capability[1]), s.inventory.DriverVersion}, nil
	}
	output, err := s.outputOf(ctx, "nvidia-smi", fmt.Sprint("--id=", c.Index),
		"--query-gpu=uuid,name,memory.total,compute_cap,driver_version", "--format=csv,noheader,nounits")
	if errors.Is(err, exec.ErrNotFound) {
		return nil, skipped("nvidia-smi is not on PATH")
	}
	fields := strings.Split(strings.TrimSpace(output), ", ")
	if err != nil || len(fields) != 5 {
		return nil, errors.Join(fmt.Errorf("nvidia-smi printed %q", output), err)
	}
	return fields, nil
}

// contextSize also corrects the workload's guess, for the checks that follow.
func (s *session) contextSize(ctx context.Context) (string, error) {
	p, err := s.foreign(ctx, 1)
	if err != nil {
		return "", err
	}
	used, usedErr := s.nvml.Used(s.cards[0].UUID)
	listing, err := s.nvml.List(s.cards[0].UUID, false)
	if err := errors.Join(usedErr, err); err != nil {
		return "", err
	}
	listed, grown := listing.Processes, used-s.idle[0]
	s.note("card_grew_mib", grown)
	i := slices.IndexFunc(listed, func(l gpu.Process) bool { return l.PID == p.pid && l.Known })
	if i < 0 {
		return "", fmt.Errorf("the card's use grew by %s, but NVML has no figure for the workload's pid %d, only %+v, so no share can be enforced: a container needs the host's pids", grown, p.pid, listed)
	}
	s.contextCost = listed[i].Used
	s.note("context_mib", s.contextCost)
	return fmt.Sprintf("a context is listed as %s, and the card's use grew by %s", s.contextCost, grown), nil
}

func (s *session) nvmlLatency(ctx context.Context) (string, error) {
	if _, err := s.foreign(ctx, s.share()); err != nil {
		return "", err
	}
	var totals, lists []time.Duration
	for range 50 {
		began := time.Now()
		_, totalErr := s.nvml.Used(s.cards[0].UUID)
		between := time.Now()
		_, listErr := s.nvml.List(s.cards[0].UUID, false)
		totals, lists = append(totals, between.Sub(began)), append(lists, time.Since(between))
		if err := errors.Join(totalErr, listErr); err != nil {
			return "", err
		}
	}
	if err := s.timeTotalsBesideLists(ctx); err != nil {
		return "", err
	}
	// A stop takes one or two such readings.
	return s.within(lab.Median(totals)+lab.Median(lists), 50*time.Millisecond, fmt.Sprintf("memory total: median %s, worst %s; process lists: median %s, worst %s",
		lab.Brief(lab.Median(totals)), lab.Brief(slices.Max(totals)), lab.Brief(lab.Median(lists)), lab.Brief(slices.Max(lists))))
}

// timeTotalsBesideLists shows whether a total waits for the lists' lock. On the simulated card it does not.
func (s *session) timeTotalsBesideLists(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	var lists errgroup.Group
	lists.Go(func() (err error) {
		for err == nil && ctx.Err() == nil {
			_, err = s.nvml.List(s.cards[0].UUID, false)
		}
		return err
	})
	var totals []time.Duration
	for more := true; more; more = lab.Sleep(ctx, 10*time.Millisecond) == nil {
		began := time.Now()
		if _, err := s.nvml.Used(s.cards[0].UUID); err != nil {
			return err
		}
		totals = append(totals, time.Since(began))
	}
	s.note("total_beside_lists_seconds", lab.Median(totals).Seconds())
	return lists.Wait()
}

func (s *session) linger(ctx context.Context) (string, error) {
	p, err := s.foreign(ctx, s.share())
	if err != nil {
		return "", err
	}
	killed := time.Now()
	died, err := lab.TimeDeath(ctx, p.pid, p.kill)
	for err == nil {
		var used size.MiB
		if used, err = s.nvml.Used(s.cards[0].UUID); err == nil && used <= s.idle[0]+slack {
			// Past this, the watchdog takes what nobody was seen to leave for someone else's.
			const assumed = 2 * time.Second
			lingered := time.Since(died)
			s.note("death_seconds", died.Sub(killed).Seconds())
			s.note("linger_seconds", lingered.Seconds())
			return s.within(lingered, assumed, fmt.Sprintf("a process with %s ended %s after its kill, and its memory was free %s later",
				s.share(), lab.Brief(died.Sub(killed)), lab.Brief(lingered)))
		}
		err = errors.Join(err, lab.Sleep(ctx, 2*time.Millisecond))
	}
	return "", fmt.Errorf("waiting for a killed process's memory: %w", err)
}

func (s *session) sandbox(ctx context.Context) (string, error) {
	amount := s.share() / 2
	script := `echo "uid $(id -u)" && echo cards /dev/nvidia[0-9]* && exec "$0" "$@"`
	job, err := s.submit(ctx, s.job("", "/bin/sh", append([]string{"-c", script, s.workload}, s.steps("use %dMiB stamp ready forever", amount)...)...))
	if err != nil {
		return "", err
	}
	said := map[string]string{}
	for _, label := range []string{"uid", "cards", "ready"} {
		lines, err := job.Said(ctx, label, 1)
		if err != nil {
			return "", err
		}
		said[label] = lines[0]
	}
	if said["uid"] == "0" || said["uid"] == "" || said["cards"] != fmt.Sprint("/dev/nvidia", s.cards[0].Minor) {
		return "", fmt.Errorf("the task ran as uid %q and saw %s", said["uid"], said["cards"])
	}
	var used size.MiB
	ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
	defer cancel()
	_, err = lab.AwaitStatus(ctx, s.node, fmt.Sprintf("the task's %s as its own", amount), func(status control.Status) bool {
		if holders := status.Cards[0].Holders; len(holders) == 1 && holders[0].Used != nil {
			used = *holders[0].Used
		}
		return max(used-amount, amount-used) <= margin
	})
	return fmt.Sprintf("uid %s saw only %s and took %s, which the watchdog read as %s", said["uid"], said["cards"], amount, used), err
}
