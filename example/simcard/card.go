package simcard

import (
	"fmt"
	"os/exec"
	"strconv"
	"strings"
	"sync"

	"github.com/gpushare/gpushare/internal/size"
)

// A Card is one simulated card, or a GPU instance of one. Its fields only describe it.
type Card struct {
	Spec
	UUID         string
	Index, Minor int

	node    *Node
	state   *cardState
	raising sync.Mutex
	// entry is its place in the state's arrays.
	entry     int
	parent    *Card
	instances []*Card
}

// Calls counts what NVML and the checkpoint calls have been asked about a card, by all processes.
type Calls struct {
	MemoryReads   int
	ProcessLists  int // compute lists read in full
	ActivityReads int // of each process's utilisation
	Registrations int // for events
	Hanging       int // calls blocked by a fault now
	Checkpoints   int // that have begun
	Restores      int // likewise
	Copying       int // checkpoints and restores that are copying now
}

// Command is a workload on this card that runs on the host, as a foreign process would.
func (c *Card) Command(steps ...string) *exec.Cmd {
	return exec.Command(c.node.Workload(), append([]string{"-card", strconv.Itoa(c.entry)}, steps...)...)
}

// Env is Node.Env for a program that is to see this card alone.
func (c *Card) Env() []string { return append(c.node.Env(), "CUDA_VISIBLE_DEVICES="+c.UUID) }

// Set switches faults on, for its instances too.
func (c *Card) Set(faults Fault) {
	for _, instance := range c.instances {
		instance.Set(faults)
	}
	if before := Fault(c.state.faults.Or(int64(faults))); faults&^before&Lost != 0 {
		c.state.losses.Add(1)
		c.node.state.announce()
	}
}

// Clear switches faults off.
func (c *Card) Clear(faults Fault) {
	for _, instance := range c.instances {
		instance.Clear(faults)
	}
	c.state.faults.And(^int64(faults))
}

// RaiseXID sends an XID error to those registered for the card's events. An instance's goes to its parent's, with its id.
func (c *Card) RaiseXID(xid int) {
	instanceID := int64(-1)
	if c.parent != nil {
		c, instanceID = c.parent, c.state.instanceID
	}
	c.raising.Lock()
	defer c.raising.Unlock()
	c.state.xids[c.state.xidsRaised.Load()%maxXIDs].Store(instanceID<<32 | int64(xid))
	c.state.xidsRaised.Add(1)
	c.node.state.announce()
}

// SetRecoveryAction sets what the driver says must be done to the card, by
// NVML's numbers: 0 is nothing, 1 a reset, 2 a reboot.
func (c *Card) SetRecoveryAction(action int) { c.state.recoveryAction.Store(int64(action)) }

// Reset is `nvidia-smi --gpu-reset`. It fails while any process has NVML
// initialised or a context on the card. Otherwise it clears the recovery action
// and Lost, its MIG instances are gone, and handles from before are dead.
func (c *Card) Reset() error {
	clients, err := c.node.NVMLClients()
	if err != nil {
		return err
	}
	users, err := c.users()
	if err != nil {
		return err
	}
	if len(clients)+len(users) > 0 {
		return fmt.Errorf("simulated card %d is in use, so end these processes first: %v have NVML initialised and %v have a context", c.Index, clients, users)
	}
	for _, instance := range c.Instances() {
		if err := instance.Destroy(); err != nil {
			return err
		}
	}
	c.state.losses.Add(1)
	c.SetRecoveryAction(0)
	c.Clear(Lost)
	return nil
}

// Invent puts one made-up entry in the compute list, in place of any earlier
// one. It takes no memory. Pid 0 removes it.
func (c *Card) Invent(pid int, used size.MiB) {
	c.state.invented.Store(int64(pid)<<32 | int64(uint32(used)))
}

// Used is the truth whatever the faults: all memory in use, less the reserve.
// It starts a workload to ask, and counts as no NVML call.
func (c *Card) Used() (size.MiB, error) {
	output, err := c.Command("used").CombinedOutput()
	if err != nil {
		return 0, fmt.Errorf("reading simulated card %d: %w: %s", c.Index, err, output)
	}
	used, err := strconv.ParseInt(strings.TrimSpace(string(output)), 10, 64)
	return size.MiB(used), err
}

// MostUsed is the most that Used has ever been.
func (c *Card) MostUsed() size.MiB { return max(c.Unowned, size.MiB(c.state.mostUsed.Load())) }

// FailedAllocations counts the out-of-memory errors that the card has given, to workloads and through libcuda.
func (c *Card) FailedAllocations() int { return int(c.state.failedAllocations.Load()) }

// MostProcesses is the most processes that have had a context at once.
func (c *Card) MostProcesses() int { return int(c.state.mostProcesses.Load()) }

// Calls returns the counts so far.
func (c *Card) Calls() Calls {
	return Calls{
		MemoryReads:   int(c.state.memoryReads.Load()),
		ProcessLists:  int(c.state.listReads.Load()),
		ActivityReads: int(c.state.activityReads.Load()),
		Registrations: int(c.state.registrations.Load()),
		Hanging:       int(c.state.hanging.Load()),
		Checkpoints:   int(c.state.checkpoints.Load()),
		Restores:      int(c.state.restores.Load()),
		Copying:       int(c.state.copying.Load()),
	}
}
