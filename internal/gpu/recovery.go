package gpu

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// Action is what the NVIDIA driver says must be done to a card, by NVML's numbers.
type Action int

// The actions. Others may come with later drivers.
const (
	NoAction Action = iota
	Reset
	Reboot
	DrainP2P
	DrainAndReset
	RecoverIMEX
	ResetBus
	RebootSystem
)

// cardXIDs are those after which NVIDIA's catalogue asks for a reset or a reboot,
// with 48 (double-bit ECC) and 74 (NVLink). They are used only where the driver
// names no action. 109 is left out: a task can cause it, and must not be able to
// stop its neighbours. NVIDIA's own device plugin ignores it too.
var cardXIDs = []int{46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158}

// CardsFault reports whether an XID means that the card needs a reset, and not that a program went wrong.
func CardsFault(xid int) bool { return slices.Contains(cardXIDs, xid) }

// Fault is what is wrong with a card until it is reset. With neither XID nor Action, nothing is.
type Fault struct {
	UUID string
	// XID is 0 if none was seen.
	XID int
	// Action is NoAction where the driver does not say.
	Action Action
}

// StopsWork is false where running tasks can finish, and only new ones must stay away.
func (f Fault) StopsWork() bool {
	return f.Action == NoAction && f.XID != 0 || slices.Contains([]Action{Reset, Reboot, ResetBus, RebootSystem}, f.Action)
}

// String is a phrase for messages, and empty if nothing is wrong.
func (f Fault) String() string {
	needs := fmt.Sprintf("needs NVIDIA's recovery action %d", f.Action)
	switch f.Action {
	case NoAction, Reset, DrainAndReset, ResetBus:
		needs = "needs a reset"
	case Reboot, RebootSystem:
		needs = "needs the node to be rebooted"
	}
	switch {
	case f.XID != 0:
		return fmt.Sprintf("the card reported XID %d and %s", f.XID, needs)
	case f.Action != NoAction:
		return "the card " + needs
	}
	return ""
}

// RecoveryAction asks what a card needs, or an instance's parent. Before driver 570 the error is errors.ErrUnsupported.
func (l *Library) RecoveryAction(uuid string) (Action, error) {
	d, err := l.find(uuid)
	if err != nil {
		return NoAction, err
	}
	d = cmp.Or(d.parent, d)
	return askDevice(l, d, d.calls, (*device).recoveryAction)
}

func (d *device) recoveryAction(handle nvml.Device) (Action, error) {
	fields, ret := []nvml.FieldValue{{FieldId: nvml.FI_DEV_GET_GPU_RECOVERY_ACTION}}, nvml.ERROR_FUNCTION_NOT_FOUND
	if d.has.fields {
		if ret = handle.GetFieldValues(fields); ret == nvml.SUCCESS {
			ret = nvml.Return(fields[0].NvmlReturn)
		}
	}
	// A driver that is older than the field takes its number for a mistake.
	if unsupported(ret) || ret == nvml.ERROR_INVALID_ARGUMENT {
		return NoAction, fmt.Errorf("reading the recovery action: %w", errors.ErrUnsupported)
	}
	return Action(binary.NativeEndian.Uint32(fields[0].Value[:])), failure("reading the recovery action", ret)
}
