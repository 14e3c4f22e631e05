// Package checkpoint moves the card memory of CUDA processes to their own RAM, and back.
// A helper process makes NVIDIA's calls, since they can hang, and only a process can be killed.
package checkpoint

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"time"
)

// HelperName is the argv[0] under which the program must call Main.
const HelperName = "gpushare-checkpoint"

// Copier makes the calls for one task. It crosses the supervisor's socket.
type Copier struct {
	// Library is the host's libcuda.
	Library string `json:"library"`
	// Within bounds a whole save or restore, and LockWithin the wait for one process's kernels.
	Within     time.Duration `json:"within_ns"`
	LockWithin time.Duration `json:"lock_within_ns"`
}

type order struct {
	Copier
	Restore bool
	Pids    []int
}

type result struct {
	Pids  []int
	Error string
}

// Save returns those of the processes that use CUDA. Their CUDA calls block until Restore, and their other threads run on.
func (c Copier) Save(ctx context.Context, pids []int) ([]int, error) {
	return c.run(ctx, order{c, false, pids})
}

// Restore needs the processes thawed, and their memory free. A process whose restore has failed can only be killed.
func (c Copier) Restore(ctx context.Context, saved []int) error {
	_, err := c.run(ctx, order{c, true, saved})
	return err
}

func (c Copier) run(ctx context.Context, o order) ([]int, error) {
	late := fmt.Errorf("NVIDIA's checkpoint calls did not return within %s", c.Within.Round(time.Second))
	ctx, cancel := context.WithTimeoutCause(ctx, c.Within, late)
	defer cancel()
	text, _ := json.Marshal(o) // plain values
	helper := exec.CommandContext(ctx, "/proc/self/exe")
	helper.Args, helper.Env, helper.Dir, helper.Stdin = []string{HelperName}, []string{}, "/", bytes.NewReader(text)
	output, err := helper.StdoutPipe()
	if err == nil {
		err = helper.Start()
	}
	if err != nil {
		return nil, err
	}
	// Nothing waits for its end: a call in NVIDIA's driver can outlast a kill, and the supervisor may collect it first.
	answer := make(chan result, 1)
	go func() {
		var r result
		if json.NewDecoder(output).Decode(&r) != nil && ctx.Err() == nil {
			r.Error = "the process that makes NVIDIA's checkpoint calls has died"
		}
		if ctx.Err() == nil {
			answer <- r
		}
		_ = helper.Wait()
	}()
	select {
	case r := <-answer:
		if r.Error != "" {
			return nil, errors.New(r.Error)
		}
		return r.Pids, nil
	case <-ctx.Done():
		if errors.Is(context.Cause(ctx), late) {
			return nil, late
		}
		return nil, errors.New("it ended during the copy")
	}
}
