package gpu

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/NVIDIA/go-nvml/pkg/dl"
	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// go-nvml binds lazily, and calling a function that the library lacks ends the
// process. So every function that this package calls through it is named in this file.

// required lists the functions without which no card can be shared.
var required = []string{
	"nvmlInit_v2",
	"nvmlShutdown",
	"nvmlErrorString",
	"nvmlSystemGetDriverVersion",
	"nvmlDeviceGetCount_v2",
	"nvmlDeviceGetHandleByIndex_v2",
	"nvmlDeviceGetHandleByUUID",
	"nvmlDeviceGetUUID",
	"nvmlDeviceGetName",
	"nvmlDeviceGetMinorNumber",
	"nvmlDeviceGetMemoryInfo",
	"nvmlDeviceGetComputeRunningProcesses",
}

// features says which optional functions the library has.
type features struct {
	cudaVersion, capability, pci, computeMode, mig bool
	memoryV2, graphicsList, mpsList, ratings       bool
	utilization, activity, events, limits, fields  bool
	instances                                      bool
}

// A session is a library that has been loaded and initialised.
type session struct {
	nvml nvml.Interface
	has  features

	direct direct
	totals totals

	callers atomic.Int32
	closed  atomic.Bool
}

// load opens the library, checks its functions and initialises it.
func load(path string) (*session, error) {
	// go-nvml's Init hides why a library would not load, and calls into it unchecked.
	file := dl.New(path, dl.RTLD_LAZY|dl.RTLD_LOCAL)
	if err := file.Open(); err != nil {
		return nil, marked{fmt.Errorf("no NVML library (%w): install the NVIDIA driver, or set nvml_library to the path of libnvidia-ml.so.1", err), ErrLibrary}
	}
	for _, name := range required {
		if !exports(file, name) {
			_ = file.Close() // so that a better one can be loaded
			return nil, marked{fmt.Errorf("%q is too old or is not NVML, as it lacks %s: upgrade the NVIDIA driver, or correct nvml_library", path, name), ErrLibrary}
		}
	}
	// The file stays loaded, even through a Release: after an upgrade on disk,
	// it is the only one that matches the running NVIDIA driver.
	s := &session{nvml: nvml.New(nvml.WithLibraryPath(path)), has: featuresOf(file), direct: directOf(path)}
	if ret := s.nvml.Init(); ret != nvml.SUCCESS {
		return nil, initError(ret)
	}
	return s, nil
}

// exports reports whether go-nvml can call the named function. Where it picks
// the newest of several versions by itself, any one of them will do.
func exports(file *dl.DynamicLibrary, name string) bool {
	found := func(suffix string) bool { return file.Lookup(name+suffix) == nil }
	switch name {
	case "nvmlDeviceGetComputeRunningProcesses", "nvmlDeviceGetGraphicsRunningProcesses",
		"nvmlDeviceGetMPSComputeRunningProcesses", "nvmlDeviceGetPciInfo":
		return found("_v3") || found("_v2") || found("")
	case "nvmlEventSetWait":
		return found("_v2") || found("")
	default:
		return found("")
	}
}

func featuresOf(file *dl.DynamicLibrary) features {
	has := func(name string) bool { return exports(file, name) }
	return features{
		cudaVersion:  has("nvmlSystemGetCudaDriverVersion"),
		capability:   has("nvmlDeviceGetCudaComputeCapability"),
		pci:          has("nvmlDeviceGetPciInfo"),
		computeMode:  has("nvmlDeviceGetComputeMode"),
		mig:          has("nvmlDeviceGetMigMode"),
		memoryV2:     has("nvmlDeviceGetMemoryInfo_v2"),
		graphicsList: has("nvmlDeviceGetGraphicsRunningProcesses"),
		mpsList:      has("nvmlDeviceGetMPSComputeRunningProcesses"),
		utilization:  has("nvmlDeviceGetUtilizationRates"),
		activity:     has("nvmlDeviceGetProcessUtilization"),
		events:       has("nvmlEventSetCreate") && has("nvmlDeviceRegisterEvents") && has("nvmlEventSetWait") && has("nvmlEventSetFree"),
		fields:       has("nvmlDeviceGetFieldValues"),
		limits:       has("nvmlDeviceSetMemoryLimits_v1") && has("nvmlDeviceGetMemoryLimits_v1"),
		instances: has("nvmlDeviceGetMaxMigDeviceCount") && has("nvmlDeviceGetMigDeviceHandleByIndex") &&
			has("nvmlDeviceGetGpuInstanceId") && has("nvmlDeviceGetComputeInstanceId"),
		ratings: has("nvmlDeviceGetBAR1MemoryInfo") && has("nvmlDeviceGetPowerManagementLimit") && has("nvmlDeviceGetMaxClockInfo") && has("nvmlDeviceGetDisplayMode") &&
			has("nvmlDeviceGetMaxPcieLinkWidth") && has("nvmlDeviceGetMaxPcieLinkGeneration") && has("nvmlDeviceGetPersistenceMode"),
	}
}

// notes tells the operator what the missing functions cost.
func (f features) notes() []string {
	var notes []string
	for _, feature := range []struct {
		present bool
		lack    string
	}{
		{f.memoryV2, "does not report the driver's reserve, which therefore counts as used memory"},
		{f.graphicsList, "does not list graphics processes, so their memory has no owner"},
		{f.mpsList, "does not list MPS clients, so their memory is not counted as theirs"},
		{f.utilization, "does not report utilisation"},
		{f.activity, "does not report each process's utilisation, so how busy a task is goes unmeasured"},
		{f.events, "does not report XID errors, so a faulty card is noticed only when it stops answering"},
		{f.limits, "has no hard memory limits, which need NVIDIA driver 615 or later"},
	} {
		if !feature.present {
			notes = append(notes, "This NVML library "+feature.lack+".")
		}
	}
	return notes
}

// initError does not ask the library for the code's text: nothing is safe to
// call after a failed Init.
func initError(ret nvml.Return) error {
	switch ret {
	case nvml.ERROR_DRIVER_NOT_LOADED:
		return errors.New("the NVIDIA driver is not loaded: run `modprobe nvidia`, then check with nvidia-smi")
	case nvml.ERROR_LIB_RM_VERSION_MISMATCH:
		return marked{errors.New("the NVML library and the loaded NVIDIA driver differ in version: reboot to finish the driver's upgrade"), ErrLibrary}
	case nvml.ERROR_NO_PERMISSION:
		return errors.New("NVML may not open the cards: run as root, with access to /dev/nvidia*")
	default:
		return fmt.Errorf("NVML failed to start with error %d: check nvidia-smi and the kernel log", int(ret))
	}
}

// failure turns NVML's answer to an attempt at doing something into an error.
func failure(doing string, ret nvml.Return) error {
	switch ret {
	case nvml.SUCCESS:
		return nil
	case nvml.ERROR_GPU_IS_LOST, nvml.ERROR_RESET_REQUIRED, nvml.ERROR_GPU_NOT_FOUND:
		return fmt.Errorf("%s: %w (%w)", doing, ErrLost, ret)
	default:
		return fmt.Errorf("%s: %w", doing, ret)
	}
}

// unsupported reports whether NVML said that the card or driver has no such feature.
func unsupported(ret nvml.Return) bool {
	return ret == nvml.ERROR_NOT_SUPPORTED || ret == nvml.ERROR_FUNCTION_NOT_FOUND
}
