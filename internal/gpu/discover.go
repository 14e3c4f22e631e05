package gpu

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpushare/gpushare/internal/model"
)

// A slot is one of NVML's card indexes.
type slot struct {
	probing gate
	device  *device // nil while the card is skipped
	skipped error
}

// Discover loads the library if need be and lists the cards. It may be called
// often: it looks again only at cards that it has skipped so far. A card once
// listed stays listed, and the other methods' errors tell of its health.
func (l *Library) Discover() (Inventory, error) {
	l.discovering.Lock()
	defer l.discovering.Unlock()
	inventory, err := l.discover()

	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case err != nil:
		l.absence = err
	case inventory.Incomplete:
		l.absence = errors.New("it did not answer when the cards were listed")
		// A card that has not answered has no UUID yet, so any slot may be the card's.
		if slices.ContainsFunc(l.slots, func(s *slot) bool { return errors.Is(s.skipped, ErrTimeout) }) {
			l.absence = marked{l.absence, ErrTimeout}
		}
	default:
		l.absence = fmt.Errorf("%w: NVML does not list it", ErrLost)
	}
	return inventory, err
}

func (l *Library) discover() (Inventory, error) {
	s, err := within(l.system, l.startDeadline, l.start)
	if errors.Is(err, ErrTimeout) {
		err = fmt.Errorf("%w: check nvidia-smi and the kernel log for a hung card", err)
	}
	if err != nil {
		return Inventory{}, err
	}
	found, err := inSession(s, l.system, l.callDeadline, s.survey)
	if err != nil {
		return Inventory{}, err
	}
	if found.count == 0 && len(l.slots) == 0 {
		// NVML counts the cards only as it starts, so the next look starts it again.
		l.session.Store(nil)
		_, _ = within(l.system, l.callDeadline, func() (nvml.Return, error) { return s.nvml.Shutdown(), nil })
		return Inventory{}, errors.New("no NVIDIA card was found")
	}
	l.probeIndexes(s, found.count)

	inventory := Inventory{DriverVersion: found.driver, CUDAVersion: found.cuda, Skipped: map[int]string{}}
	for index, slot := range l.slots {
		if slot.device == nil {
			inventory.Notes = append(inventory.Notes, fmt.Sprintf("Card %d is skipped: %v.", index, slot.skipped))
			inventory.Skipped[index] = slot.skipped.Error()
			inventory.Incomplete = inventory.Incomplete || !errors.Is(slot.skipped, errUnfit)
			continue
		}
		inventory.Cards = append(inventory.Cards, slot.device.card)
		if slot.device.card.Exclusive {
			inventory.Notes = append(inventory.Notes, fmt.Sprintf(
				"Card %d is in exclusive compute mode, so only one process can use it: to share it, run `nvidia-smi -i %[1]d -c DEFAULT` and restart the agent.", index))
		}
	}
	inventory.Notes = append(inventory.Notes, s.has.notes()...)
	return inventory, nil
}

// start keeps the session itself, so that one that comes after the deadline is not wasted.
func (l *Library) start() (*session, error) {
	if l.released.Load() {
		return nil, ErrReleased
	}
	if s := l.session.Load(); s != nil {
		return s, nil
	}
	s, err := load(l.path)
	l.session.Store(s)
	return s, err
}

type survey struct {
	driver, cuda string
	count        int
}

func (s *session) survey() (survey, error) {
	var found survey
	var ret nvml.Return
	if found.driver, ret = s.nvml.SystemGetDriverVersion(); ret != nvml.SUCCESS {
		return found, failure("reading the NVIDIA driver's version", ret)
	}
	if s.has.cudaVersion {
		if version, ret := s.nvml.SystemGetCudaDriverVersion(); ret == nvml.SUCCESS {
			found.cuda = fmt.Sprintf("%d.%d", version/1000, version%1000/10)
		}
	}
	found.count, ret = s.nvml.DeviceGetCount()
	return found, failure("counting cards", ret)
}

// probeIndexes probes all cards not yet known at once, so that hung ones cost one deadline in all.
func (l *Library) probeIndexes(s *session, count int) {
	for len(l.slots) < count {
		l.slots = append(l.slots, &slot{probing: make(gate, 1)})
	}
	var probes sync.WaitGroup
	for index, slot := range l.slots {
		if slot.device != nil {
			continue
		}
		probes.Go(func() {
			d, err := inSession(s, slot.probing, l.callDeadline, func() (*device, error) { return s.probe(index, l.kinds) })
			if err == nil {
				err = l.add(d)
			}
			if slot.skipped = err; err == nil {
				slot.device = d
			}
		})
	}
	probes.Wait()
}

func (l *Library) add(d *device) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	// Listing a card twice would book its memory twice.
	if known := l.devices[d.card.UUID]; known != nil {
		return fmt.Errorf("it has the UUID of card %d; restart the agent to number the cards afresh", known.card.Index)
	}
	l.devices[d.card.UUID] = d
	close(l.grew)
	l.grew = make(chan struct{})
	return nil
}

// probe describes the card at an index, or says why it cannot be shared.
func (s *session) probe(index int, kinds model.Kinds) (*device, error) {
	handle, ret := s.nvml.DeviceGetHandleByIndex(index)
	if ret != nvml.SUCCESS {
		return nil, failure("finding it", ret)
	}
	d := &device{session: s, kinds: kinds, card: Card{Index: index}, calls: make(gate, callsPerCard), activityCalls: make(gate, 1)}
	for _, step := range []func(nvml.Device) error{d.probeModes, d.probeMemory, d.probeIdentity, d.probeRatings, d.probeProcesses, d.probeLimits} {
		if err := step(handle); err != nil {
			return nil, err
		}
	}
	return d, nil
}

func unfit(format string, args ...any) error { return marked{fmt.Errorf(format, args...), errUnfit} }

func (d *device) probeModes(handle nvml.Device) error {
	if d.has.mig {
		switch mode, _, ret := handle.GetMigMode(); {
		case unsupported(ret):
		case ret != nvml.SUCCESS:
			return failure("reading its MIG mode", ret)
		case mode == nvml.DEVICE_MIG_ENABLE:
			return unfit("it is in MIG mode; to share it, run `nvidia-smi -i %d -mig 0`", d.card.Index)
		}
	}
	if d.has.computeMode {
		switch mode, ret := handle.GetComputeMode(); {
		case unsupported(ret):
		case ret != nvml.SUCCESS:
			return failure("reading its compute mode", ret)
		case mode == nvml.COMPUTEMODE_PROHIBITED:
			return unfit("its compute mode prohibits CUDA; to share it, run `nvidia-smi -i %d -c DEFAULT`", d.card.Index)
		default:
			d.card.Exclusive = mode != nvml.COMPUTEMODE_DEFAULT
		}
	}
	return nil
}

func (d *device) probeIdentity(handle nvml.Device) error {
	var ret nvml.Return
	if d.card.UUID, ret = handle.GetUUID(); ret != nvml.SUCCESS {
		return failure("reading its UUID", ret)
	}
	if d.card.Model, ret = handle.GetName(); ret != nvml.SUCCESS {
		return failure("reading its name", ret)
	}
	if d.card.Minor, ret = handle.GetMinorNumber(); ret != nvml.SUCCESS {
		return failure("reading its device node's number", ret)
	}
	// The rest only labels the card, which can be shared without it.
	if d.has.capability {
		if major, minor, ret := handle.GetCudaComputeCapability(); ret == nvml.SUCCESS {
			d.card.ComputeCapability = fmt.Sprintf("%d.%d", major, minor)
		}
	}
	if d.has.pci {
		if pci, ret := handle.GetPciInfo(); ret == nvml.SUCCESS {
			d.card.PCIBusID = fmt.Sprintf("%08X:%02X:%02X.0", pci.Domain, pci.Bus, pci.Device)
		}
	}
	return nil
}

func (d *device) probeProcesses(handle nvml.Device) error {
	_, _, err := attached{d, handle}.readLists(computeList)
	if ret, failed := errors.AsType[nvml.Return](err); failed && unsupported(ret) {
		return unfit("it gives no process list, so shares on it could not be enforced")
	}
	return err
}

// probeLimits asks for the root cgroup's limit. It has none, but a card that
// knows of limits says so in other words than one that does not.
func (d *device) probeLimits(handle nvml.Device) error {
	if !d.has.limits {
		return nil
	}
	_, ret := handle.GetMemoryLimits_v1("/sys/fs/cgroup")
	if err := failure("looking for hard limits", ret); errors.Is(err, ErrLost) {
		return err
	}
	d.card.HardLimit = !unsupported(ret)
	return nil
}
