package simcard

import (
	"errors"
	"math"
	"os"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/size"
)

// This file mirrors the start of c/state.h. The rest of the state is C's alone.

const (
	maxGPUs    = 16
	maxCards   = 72
	maxPlaces  = 7
	maxSlots   = 512
	maxTargets = 1024
	maxXIDs    = 64
	modelBytes = 64
	stateBytes = 9 << 20
	maxTotal   = size.MiB(1<<22 - 1) // SIZE_BITS in c/memory.c
)

// A DriverState decides how NVML's start goes.
type DriverState int64

// The states of the NVIDIA driver.
const (
	DriverLoaded DriverState = iota
	DriverNotLoaded
	DriverMismatched // its version is not the library's
	DriverHung       // the start blocks until the state changes
)

// A Fault is a way for a card to misbehave or to be set up. Several can be ORed.
type Fault int64

// The faults of a card.
const (
	Errors             Fault = 1 << iota // every call fails
	Hang                                 // every call blocks until this is cleared
	Lost                                 // off the bus; handles from before stay dead
	UnknownUsage                         // lists give no figures
	GarbledUsage                         // lists give more than the card has
	TwoLists                             // every process is also in the graphics list
	NoProcessList                        // lists are not supported
	BadListSize                          // lists ask for room for 0 entries
	LimitsFail                           // setting a hard limit fails
	Exclusive                            // compute mode: one process at a time
	Prohibited                           // compute mode: none
	MIG                                  // MIG mode is on
	UnifiedMemory                        // memory info is not supported
	NoRecoveryAction                     // the recovery action is not supported, as before driver 570
	NoActivity                           // each process's utilisation is not supported
	GarbledActivity                      // its list is filled up with impossible entries
	ActivityHangs                        // that call alone blocks until this is cleared
	LongEntries                          // a process list's entries have 32 bytes, as under driver 535.54
	ShortEntries                         // they have 16, whatever the function's version
	PrivateEntryPoints                   // cuGetProcAddress answers with addresses that libcuda does not export
	AllocationsHang                      // a call that takes more of the card blocks until this is cleared
	LockHangs                            // cuCheckpointProcessLock blocks until its timeout, or until this is cleared
	CheckpointFails                      // a checkpoint fails after its copy, and leaves the process locked
	CheckpointHangs                      // a checkpoint blocks after its copy, still on the card, until this is cleared
	RestoreFails                         // a restore fails, and ruins the process
	RestoreHangs                         // a restore blocks, with its room taken, until this is cleared
	SlowSamples                          // utilisation is sampled once a second, and not six times
)

type cardState struct {
	uuid  [48]byte
	model [modelBytes]byte

	minor                              int64
	capability                         [2]int64
	hardLimits                         int64
	total, reserve, context, unowned   size.MiB
	linger, listLatency, memoryLatency time.Duration
	copySpeed                          int64

	parent, instanceID, slices, computes int64
	places                               [maxPlaces]atomic.Int64

	faults, losses, invented, xidsRaised atomic.Int64
	xids                                 [maxXIDs]atomic.Int64
	recoveryAction                       atomic.Int64

	failedAllocations, mostProcesses, mostUsed                    atomic.Int64
	memoryReads, listReads, activityReads, registrations, hanging atomic.Int64
	checkpoints, restores, copying                                atomic.Int64
}

type nodeState struct {
	cardBytes, count      int64
	driver, mostProcesses atomic.Int64
	events                atomic.Uint32
	cards                 [maxCards]cardState
}

// createState makes the shared file, opens it and maps it.
func createState(path string) (*os.File, *nodeState, error) {
	// Written in full: a hole in a mapped file is a SIGBUS on a full disk.
	if err := place(path, make([]byte, stateBytes), 0o666); err != nil {
		return nil, nil, err
	}
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, nil, err
	}
	mapped, err := unix.MmapPtr(int(file.Fd()), 0, nil, stateBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, nil, errors.Join(err, file.Close())
	}
	state := (*nodeState)(mapped)
	state.cardBytes = int64(unsafe.Sizeof(cardState{}))
	return file, state, nil
}

// announce wakes every process that waits for an event.
func (s *nodeState) announce() {
	const futexWake = 1
	s.events.Add(1)
	_, _, _ = unix.Syscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&s.events)), futexWake, math.MaxInt32)
}

func (s *nodeState) unmap() error { return unix.MunmapPtr(unsafe.Pointer(s), stateBytes) }

func (c *cardState) fill(uuid string, minor int, spec Spec) {
	copy(c.uuid[:], uuid)
	copy(c.model[:], spec.Model)
	c.minor = int64(minor)
	c.capability = [2]int64{int64(spec.Capability[0]), int64(spec.Capability[1])}
	if spec.HardLimits {
		c.hardLimits = 1
	}
	c.total, c.reserve, c.context, c.unowned = spec.Total, spec.Reserve, spec.Context, spec.Unowned
	c.linger, c.listLatency, c.memoryLatency = spec.Linger, spec.ListLatency, spec.MemoryLatency
	c.copySpeed = spec.CopySpeed
}
