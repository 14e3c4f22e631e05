package gpu

import (
	"cmp"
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
	contents
	// skipped is why it has no devices.
	skipped error
}

// contents are what a look at one index found.
type contents struct {
	// devices are the card itself, or else the instances of parent.
	devices []*device
	parent  *device
	notes   []string
	// settled is true of a card that has no MIG mode, and so stays as it is.
	settled bool
}

// Discover loads the library if need be and lists the cards. It may be called often: it looks again
// only at cards that it has skipped so far, and at MIG. A card once listed stays listed unless the
// operator changes its MIG mode or destroys the instance, and the other methods' errors tell of its health.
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
		inventory.Notes = append(inventory.Notes, slot.notes...)
		if slot.parent != nil {
			inventory.Parents = append(inventory.Parents, slot.parent.card)
		}
		if len(slot.devices) == 0 {
			inventory.Notes = append(inventory.Notes, fmt.Sprintf("Card %d is skipped: %v.", index, slot.skipped))
			inventory.Skipped[index] = slot.skipped.Error()
			inventory.Incomplete = inventory.Incomplete || !errors.Is(slot.skipped, errUnfit)
		}
		for _, d := range slot.devices {
			inventory.Cards = append(inventory.Cards, d.card)
			if d.card.Exclusive {
				inventory.Notes = append(inventory.Notes, fmt.Sprintf(
					"Card %s is in exclusive compute mode, so only one process can use it: to share it, run `nvidia-smi -i %d -c DEFAULT` and restart the agent.", d.card.Label(), index))
			}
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

// probeIndexes looks at all cards at once, so that hung ones cost one deadline in all.
func (l *Library) probeIndexes(s *session, count int) {
	for len(l.slots) < count {
		l.slots = append(l.slots, &slot{probing: make(gate, 1)})
	}
	var probes sync.WaitGroup
	for index, slot := range l.slots {
		if slot.settled {
			continue
		}
		last := slot.contents
		probes.Go(func() {
			found, err := inSession(s, slot.probing, l.callDeadline, func() (contents, error) { return s.look(index, l.kinds, last) })
			// What does not answer stays as it was.
			if err == nil || errors.Is(err, errUnfit) {
				err = cmp.Or(l.replace(slot, found), err)
			}
			if len(slot.devices) == 0 {
				slot.skipped = err
			}
		})
	}
	probes.Wait()
}

// all has the parent too.
func (c contents) all() []*device {
	if c.parent != nil {
		return append([]*device{c.parent}, c.devices...)
	}
	return c.devices
}

// replace puts what was found in the place of what the slot had.
func (l *Library) replace(slot *slot, found contents) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	before, after := slot.all(), found.all()
	for _, d := range after {
		// Listing a card twice would book its memory twice.
		if known := l.devices[d.card.UUID]; known != nil && !slices.Contains(before, known) {
			return fmt.Errorf("it has the UUID of card %d; restart the agent to number the cards afresh", known.card.Index)
		}
	}
	if slot.contents = found; slices.Equal(before, after) {
		return nil
	}
	for _, d := range before {
		if delete(l.devices, d.card.UUID); !slices.Contains(after, d) {
			d.totals.watch(d, Band{}, l.stuckAfter)
		}
	}
	for _, d := range after {
		l.devices[d.card.UUID] = d
	}
	close(l.changed)
	l.changed = make(chan struct{})
	return nil
}

// look describes the card at an index, or says why it cannot be shared.
func (s *session) look(index int, kinds model.Kinds, last contents) (contents, error) {
	handle, ret := s.nvml.DeviceGetHandleByIndex(index)
	if known := last.all(); len(known) > 0 {
		// The index may be another card's by now.
		handle, ret = s.nvml.DeviceGetHandleByUUID(known[0].card.UUID)
	}
	if ret != nvml.SUCCESS {
		return contents{}, failure("finding it", ret)
	}
	mode, ret := 0, nvml.ERROR_FUNCTION_NOT_FOUND
	if s.has.mig {
		mode, _, ret = handle.GetMigMode()
	}
	switch {
	case ret != nvml.SUCCESS && !unsupported(ret):
		return contents{}, failure("reading its MIG mode", ret)
	case ret == nvml.SUCCESS && mode == nvml.DEVICE_MIG_ENABLE:
		return s.lookAtParent(handle, index, kinds, last)
	case last.parent == nil && len(last.devices) > 0:
		return last, nil
	}
	d := s.newDevice(index, kinds)
	if err := runProbes(handle, d.probeComputeMode, d.probeMemory, d.probeIdentity, d.probeRatings, d.probeProcesses, d.probeLimits); err != nil {
		return contents{}, err
	}
	return contents{devices: []*device{d}, settled: unsupported(ret)}, nil
}

func (s *session) newDevice(index int, kinds model.Kinds) *device {
	return &device{session: s, kinds: kinds, card: Card{Index: index}, calls: make(gate, callsPerCard), activityCalls: make(gate, 1)}
}

func runProbes(handle nvml.Device, probes ...func(nvml.Device) error) error {
	for _, probe := range probes {
		if err := probe(handle); err != nil {
			return err
		}
	}
	return nil
}

func unfit(format string, args ...any) error { return marked{fmt.Errorf(format, args...), errUnfit} }

func (d *device) probeComputeMode(handle nvml.Device) error {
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
		if d.card.Unified {
			d.card.NoProcessList = true // the limiter's figures stand in
			return nil
		}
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
