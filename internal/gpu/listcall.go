package gpu

// #include <stdlib.h>
// #include "listcall.h"
import "C"

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"
	"unsafe"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/size"
)

// go-nvml asks for a list with room for one process, then two, then four, and each
// try takes as long as a whole list. So this file makes the calls itself.

// firstRoom is processes enough for most cards, and mostRoom is more than any has.
const firstRoom, mostRoom = 128, 8192

// errNoRoom is for a list that must be asked for again.
var errNoRoom = errors.New("NVML gave a malformed answer: a list fits in no room")

// listNames is in the order of listSet's bits.
var listNames = [...]struct{ function, kind string }{{"Compute", "compute"}, {"Graphics", "graphics"}, {"MPSCompute", "MPS"}}

// attached is a card with its handle.
type attached struct {
	*device
	handle nvml.Device
}

func (a attached) total() (size.MiB, error) { return a.used(a.handle) }

func (a attached) readLists(which listSet) ([]nvml.ProcessInfo, listSet, error) {
	return a.readListsFrom(which, firstRoom)
}

func (a attached) readListsFrom(which listSet, room int) (entries []nvml.ProcessInfo, empty listSet, err error) {
	for ; ; room *= 8 {
		if entries, empty, err = a.tryLists(which, room); !errors.Is(err, errNoRoom) || room >= mostRoom {
			return entries, empty, err
		}
	}
}

func (a attached) tryLists(which listSet, room int) (entries []nvml.ProcessInfo, empty listSet, _ error) {
	if a.direct.lists[0].address == 0 {
		return nil, 0, failure("listing compute processes", nvml.ERROR_FUNCTION_NOT_FOUND)
	}
	// Another thread uses all this, so it cannot be Go's memory.
	calls := (*C.struct_list_calls)(C.malloc(C.sizeof_struct_list_calls))
	defer C.free(unsafe.Pointer(calls))
	clear(unsafe.Slice((*byte)(unsafe.Pointer(calls)), C.sizeof_struct_list_calls))
	calls.device = C.uintptr_t(addressOf(a.handle))
	for i, f := range a.direct.lists {
		if which&(1<<i) != 0 && f.address != 0 {
			buffer := C.CBytes(make([]byte, room*slices.Max(entrySizes)))
			defer C.free(buffer)
			calls.each[i] = C.struct_list_call{function: C.uintptr_t(f.address), entries: buffer, count: C.uint(room)}
		}
	}
	callAside(calls)

	for i, call := range calls.each {
		if call.function == 0 {
			continue
		}
		switch ret, doing := nvml.Return(call.result), "listing "+listNames[i].kind+" processes"; {
		case ret == nvml.ERROR_INSUFFICIENT_SIZE, ret == nvml.SUCCESS && int(call.count) > room:
			return nil, 0, fmt.Errorf("%s: %w", doing, errNoRoom)
		case ret == nvml.SUCCESS && call.count == 0, unsupported(ret) && (1<<i != computeList || a.card.NoProcessList):
			empty |= 1 << i
		case ret != nvml.SUCCESS:
			return nil, 0, failure(doing, ret)
		default:
			entries = append(entries, entriesIn(call.entries, int(call.count), a.direct.lists[i].entryBytes)...)
		}
	}
	return entries, empty, nil
}

// entrySizes are all that NVML has written. Some drivers, such as 535.54, do not write the size that their function's version has.
var entrySizes = []int{32, 24, 16}

// entriesIn reads a list that was all zeros before the call. It goes by the declared size, unless
// that gives impossible pids and another size gives none.
func entriesIn(list unsafe.Pointer, count, declared int) []nvml.ProcessInfo {
	read := func(entryBytes int) (entries []nvml.ProcessInfo) {
		for n := range count {
			// Every version's entry begins as the first one's does.
			entry := (*nvml.ProcessInfo_v1)(unsafe.Add(list, n*entryBytes))
			entries = append(entries, nvml.ProcessInfo{Pid: entry.Pid, UsedGpuMemory: entry.UsedGpuMemory})
		}
		return entries
	}
	const pidLimit = 1 << 22 // Linux's
	impossible := func(e nvml.ProcessInfo) bool { return e.Pid == 0 || e.Pid >= pidLimit }
	for _, entryBytes := range append([]int{declared}, entrySizes...) {
		if entries := read(entryBytes); !slices.ContainsFunc(entries, impossible) {
			return entries
		}
	}
	return read(declared)
}

// callAside uses a thread that Go does not know of, if it can have one. While a
// goroutine is in C, Go's runtime wakes up to check on it, some fifty times for each list.
func callAside(calls *C.struct_list_calls) {
	if fd, err := unix.Eventfd(0, unix.EFD_NONBLOCK|unix.EFD_CLOEXEC); err == nil {
		done := os.NewFile(uintptr(fd), "done")
		defer func() { _ = done.Close() }()
		if calls.done = C.int(fd); C.lists_begin(calls) == 0 {
			awaitCount(done)
			return
		}
	}
	C.lists_call(calls)
}

// awaitCount waits for an eventfd or a timerfd, or until it is closed.
func awaitCount(file *os.File) {
	for {
		if _, err := file.Read(make([]byte, 8)); err == nil || errors.Is(err, os.ErrClosed) {
			return
		}
		time.Sleep(time.Millisecond) // the kernel had no room to let Go wait for it
	}
}
