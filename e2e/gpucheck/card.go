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

	"github.com/gpushare/gpushare/e2e/internal/lab"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/size"
)

func (s *session) attributes(ctx context.Context) (string, error) {
	node, err := s.node.Node(ctx)
	if err != nil {
		return "", err
	}
	var told []string
	for _, c := range s.cards {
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
		spec := s.node.Sim.Card(c.Index)
		return []string{spec.UUID, spec.Model, fmt.Sprint(int64(spec.Total)), fmt.Sprintf("%d.%d", spec.Capability[0], spec.Capability[1]), s.inventory.DriverVersion}, nil
	}
	output, err := exec.CommandContext(ctx, "nvidia-smi", fmt.Sprint("--id=", c.Index),
		"--query-gpu=uuid,name,memory.total,compute_cap,driver_version", "--format=csv,noheader,nounits").CombinedOutput()
	if errors.Is(err, exec.ErrNotFound) {
		return nil, skipped("nvidia-smi is not on PATH")
	}
	fields := strings.Split(strings.TrimSpace(string(output)), ", ")
	if err != nil || len(fields) != 5 {
		return nil, errors.Join(fmt.Errorf("nvidia-smi printed %q", output), err)
	}
	return fields, nil
}

// contextSize also corrects the workload's guess, for the checks that follow.
func (s *session) contextSize(ctx context.Context) (string, error) {
	cmd, err := s.foreign(ctx, 1)
	if err != nil {
		return "", err
	}
	listed, err := s.nvml.Processes(s.cards[0].UUID)
	if err != nil {
		return "", err
	}
	i := slices.IndexFunc(listed, func(p gpu.Process) bool { return p.PID == cmd.Process.Pid && p.Known })
	if i < 0 {
		return "", fmt.Errorf("NVML has no figure for the workload's pid %d, only %+v, so no share can be enforced: a container needs the host's pids", cmd.Process.Pid, listed)
	}
	s.contextCost = listed[i].Used
	if s.contextCost > contextAllowance+tolerance {
		return "", fmt.Errorf("a context costs %s, more than context_allowance and tolerance together, so a capped framework could be stopped", s.contextCost)
	}
	return fmt.Sprintf("a context costs %s; context_allowance is %s", s.contextCost, contextAllowance), nil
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
		_, listErr := s.nvml.Processes(s.cards[0].UUID)
		totals, lists = append(totals, between.Sub(began)), append(lists, time.Since(between))
		if err := errors.Join(totalErr, listErr); err != nil {
			return "", err
		}
	}
	// A stop takes two such readings.
	return s.within(lab.Median(totals)+lab.Median(lists), 50*time.Millisecond, fmt.Sprintf("memory total: median %s, worst %s; process lists: median %s, worst %s",
		lab.Brief(lab.Median(totals)), lab.Brief(slices.Max(totals)), lab.Brief(lab.Median(lists)), lab.Brief(slices.Max(lists))))
}

func (s *session) linger(ctx context.Context) (string, error) {
	cmd, err := s.foreign(ctx, s.share())
	if err != nil {
		return "", err
	}
	killed := time.Now()
	died, err := lab.TimeDeath(ctx, cmd.Process.Pid, cmd.Process.Kill)
	for err == nil {
		var used size.MiB
		if used, err = s.nvml.Used(s.cards[0].UUID); err == nil && used <= s.idle[0]+slack {
			// Past this, the watchdog takes what nobody was seen to leave for someone else's.
			const assumed = 2 * time.Second
			lingered := time.Since(died)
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
		return max(used-amount, amount-used) <= contextAllowance
	})
	return fmt.Sprintf("uid %s saw only %s and took %s, which the watchdog read as %s", said["uid"], said["cards"], amount, used), err
}
