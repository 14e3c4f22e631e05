package simcard

import (
	"encoding/binary"
	"os"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/shoenig/test/must"
)

// A process can load only one NVML, so this is the one test here that does.
func TestACardIsResetOnlyOnceEveryoneHasLetGo(t *testing.T) {
	node := newNode(t, RTX4090, RTX4090)
	card := node.Card(0)
	library := nvml.New(nvml.WithLibraryPath(node.Library()))
	action := func(device nvml.Device) (uint32, nvml.Return) {
		fields := []nvml.FieldValue{{FieldId: nvml.FI_DEV_GET_GPU_RECOVERY_ACTION}}
		if ret := device.GetFieldValues(fields); ret != nvml.SUCCESS {
			return 0, ret
		}
		return binary.NativeEndian.Uint32(fields[0].Value[:]), nvml.Return(fields[0].NvmlReturn)
	}
	answers := func(device nvml.Device, want uint32, wantRet nvml.Return) {
		t.Helper()
		got, ret := action(device)
		must.Eq(t, wantRet, ret)
		must.Eq(t, want, got)
	}

	must.Eq(t, nvml.SUCCESS, library.Init())
	must.Eq(t, nvml.SUCCESS, library.Init())
	old, _ := library.DeviceGetHandleByIndex(0)
	answers(old, 0, nvml.SUCCESS)
	card.SetRecoveryAction(1)
	answers(old, 1, nvml.SUCCESS)
	card.Set(NoRecoveryAction)
	answers(old, 0, nvml.ERROR_NOT_SUPPORTED)
	card.Clear(NoRecoveryAction)

	must.Eq(t, nvml.SUCCESS, library.Shutdown())
	clients, err := node.NVMLClients()
	must.NoError(t, err)
	must.Eq(t, []int{os.Getpid()}, clients)
	must.ErrorContains(t, card.Reset(), "in use")
	must.Eq(t, nvml.SUCCESS, library.Shutdown())
	answers(old, 0, nvml.ERROR_UNINITIALIZED)

	kill := start(t, card.Command("use", "1GiB", "forever"))
	awaitUsed(t, card, 1024+card.Unowned)
	must.ErrorContains(t, card.Reset(), "in use")
	must.NoError(t, node.Card(1).Reset())
	kill()
	must.NoError(t, card.Reset())

	must.Eq(t, nvml.SUCCESS, library.Init())
	answers(old, 0, nvml.ERROR_GPU_IS_LOST)
	fresh, _ := library.DeviceGetHandleByIndex(0)
	answers(fresh, 0, nvml.SUCCESS)
	card.Set(Lost)
	must.Eq(t, nvml.SUCCESS, library.Shutdown())
	must.NoError(t, card.Reset())
	must.Eq(t, nvml.SUCCESS, library.Init())
	_, ret := library.DeviceGetHandleByIndex(0)
	must.Eq(t, nvml.SUCCESS, ret)
	must.Eq(t, nvml.SUCCESS, library.Shutdown())
}
