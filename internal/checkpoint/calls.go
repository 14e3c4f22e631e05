package checkpoint

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include "calls.h"

static int call(void *function, int first, void *second) { return ((checkpoint_call)function)(first, second); }
*/
import "C"

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime"
	"time"
	"unsafe"
)

// This file runs in the helper's process, which ends after one order and so frees nothing.

// Main carries out the order on its standard input.
func Main() error {
	runtime.LockOSThread() // dlerror's text belongs to a thread
	var o order
	if err := json.NewDecoder(os.Stdin).Decode(&o); err != nil {
		return errors.New("only a supervisor starts this")
	}
	var r result
	cuda, err := open(o.Library)
	if err == nil && o.Restore {
		err = cuda.restore(o.Pids, o.Pids)
	} else if err == nil {
		r.Pids, err = cuda.save(o.Pids, o.LockWithin)
	}
	if err != nil {
		r.Error = err.Error()
	}
	return json.NewEncoder(os.Stdout).Encode(r)
}

// library has libcuda's functions, each by the end of its name.
type library map[string]unsafe.Pointer

const prefix = "cuCheckpointProcess"

func open(path string) (library, error) {
	handle := C.dlopen(C.CString(path), C.RTLD_NOW)
	if handle == nil {
		return nil, errors.New(C.GoString(C.dlerror()))
	}
	cuda := library{}
	for _, name := range []string{"GetRestoreThreadId", "Lock", "Checkpoint", "Restore", "Unlock"} {
		if cuda[name] = C.dlsym(handle, C.CString(prefix+name)); cuda[name] == nil {
			return nil, fmt.Errorf("NVIDIA's driver has no %s%s", prefix, name)
		}
	}
	// A restore needs either this or persistence mode, and says so itself if it has neither.
	if start := C.dlsym(handle, C.CString("cuInit")); start != nil {
		C.call(start, 0, nil)
	}
	return cuda, nil
}

// each makes a call for one process after the other, and returns those for which it worked before the first failure.
func (cuda library) each(name string, pids []int, timeout time.Duration) ([]int, error) {
	for i, pid := range pids {
		args := C.struct_checkpoint_args{lock_timeout_ms: C.unsigned(timeout.Milliseconds())}
		if code := C.call(cuda[name], C.int(pid), unsafe.Pointer(&args)); code != 0 {
			return pids[:i], fmt.Errorf("%s%s gave CUDA error %d", prefix, name, code)
		}
	}
	return pids, nil
}

// save locks all processes before it copies any, as they may wait for each other. After a failure it lets them run again, if it can.
func (cuda library) save(all []int, lockWithin time.Duration) (pids []int, err error) {
	for _, pid := range all {
		if _, err := cuda.each("GetRestoreThreadId", []int{pid}, 0); err == nil {
			pids = append(pids, pid)
		}
	}
	var copied []int
	locked, err := cuda.each("Lock", pids, lockWithin)
	if err == nil {
		copied, err = cuda.each("Checkpoint", pids, 0)
	}
	if err != nil {
		_ = cuda.restore(copied, locked) // they are killed if they cannot act on their yield signal
	}
	return pids, err
}

func (cuda library) restore(copied, locked []int) error {
	_, err := cuda.each("Restore", copied, 0)
	if err == nil {
		_, err = cuda.each("Unlock", locked, 0)
	}
	return err
}
