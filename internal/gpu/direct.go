package gpu

// #cgo LDFLAGS: -ldl
// #include <dlfcn.h>
// #include <stdlib.h>
import "C"

import (
	"reflect"
	"unsafe"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// direct has the functions that our own C calls, without go-nvml. An address is 0 for one that the library lacks.
type direct struct {
	memoryV1, memoryV2 uintptr
	// lists is in the order of listSet's bits.
	lists [len(listNames)]listFunction
}

type listFunction struct {
	address uintptr
	// entryBytes is the size of one process's entry, which grew in version 2.
	entryBytes int
}

// directOf needs a library that is loaded, and stays so.
func directOf(library string) (d direct) {
	path := C.CString(library)
	defer C.free(unsafe.Pointer(path))
	file := C.dlopen(path, C.RTLD_LAZY|C.RTLD_NOLOAD)
	if file == nil {
		return d
	}
	defer C.dlclose(file)
	find := func(name string) uintptr {
		symbol := C.CString(name)
		defer C.free(unsafe.Pointer(symbol))
		return uintptr(C.dlsym(file, symbol))
	}
	d.memoryV1, d.memoryV2 = find("nvmlDeviceGetMemoryInfo"), find("nvmlDeviceGetMemoryInfo_v2")
	for i, list := range listNames {
		for _, version := range []struct {
			suffix     string
			entryBytes uintptr
		}{{"", unsafe.Sizeof(nvml.ProcessInfo_v1{})}, {"_v2", unsafe.Sizeof(nvml.ProcessInfo_v2{})}, {"_v3", unsafe.Sizeof(nvml.ProcessInfo{})}} {
			if address := find("nvmlDeviceGet" + list.function + "RunningProcesses" + version.suffix); address != 0 {
				d.lists[i] = listFunction{address, int(version.entryBytes)}
			}
		}
	}
	return d
}

// addressOf is NVML's own handle, which go-nvml keeps in a type that it does not export.
func addressOf(handle nvml.Device) uintptr {
	return reflect.ValueOf(handle).FieldByName("Handle").Pointer()
}
