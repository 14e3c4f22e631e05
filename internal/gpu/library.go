package gpu

import (
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

const (
	// callDeadline is hundreds of times the slowest healthy call, a process list.
	callDeadline = 2 * time.Second
	// startDeadline allows for waking every card on a node without persistence mode.
	startDeadline = 30 * time.Second
	// stuckAfter is how late the loop that reads the totals may be, and so how long a hung card can hold up the others.
	stuckAfter = 50 * time.Millisecond
	// callsPerCard lets memory, lists, utilisation and a limit be asked for at once.
	callsPerCard = 4
)

// Library is NVML. A process can load only one.
type Library struct {
	path                                    string
	kinds                                   model.Kinds
	callDeadline, startDeadline, stuckAfter time.Duration

	system   gate // for calls that concern no one card
	session  atomic.Pointer[session]
	released atomic.Bool

	discovering sync.Mutex
	slots       []*slot // by index; guarded by discovering

	mu      sync.Mutex
	devices map[string]*device // by UUID, with instances' parents
	changed chan struct{}      // closed and replaced when devices changes
	absence error              // why a card is not in devices
}

// Open names the library to use, by path or by file name. Discover loads it.
func Open(path string, kinds model.Kinds) *Library {
	return &Library{
		kinds:         kinds,
		path:          path,
		callDeadline:  callDeadline,
		startDeadline: startDeadline,
		stuckAfter:    stuckAfter,
		system:        make(gate, 1),
		devices:       map[string]*device{},
		changed:       make(chan struct{}),
		absence:       errStarting,
	}
}

// Used returns the memory in use on a card, less Card.Reserve. It is cheap.
// With unified memory that is all of the host's, and so below 0 until the host has filled its reserve.
func (l *Library) Used(uuid string) (size.MiB, error) {
	return ask(l, uuid, (*device).used)
}

// List returns the processes on a card, each once, in order of pid. It takes a lock that applications
// also need, so it should be called sparingly. If quick, it skips the lists that were empty when all
// were last read, provided that the others leave as much memory unexplained as there was then.
func (l *Library) List(uuid string, quick bool) (Listing, error) {
	return ask(l, uuid, func(d *device, handle nvml.Device) (Listing, error) {
		found, err := d.lister.list(attached{d, handle}, d.card.Total, quick)
		if d.card.Unified {
			found.HostReserve, found.Unlisted = d.card.Reserve, d.card.NoProcessList
		}
		return found, err
	})
}

// Utilization returns how busy a card has lately been, in percent.
func (l *Library) Utilization(uuid string) (int, error) {
	return ask(l, uuid, (*device).utilization)
}

// SetLimit caps what the processes in a cgroup v2 folder can allocate on a
// card, until that cgroup is removed. After ErrTimeout it may yet take effect.
func (l *Library) SetLimit(uuid, cgroupDir string, limit size.MiB) error {
	_, err := ask(l, uuid, func(d *device, handle nvml.Device) (struct{}, error) {
		return struct{}{}, d.setLimit(handle, cgroupDir, limit)
	})
	return err
}

// ask puts one question to one card, under the deadline.
func ask[T any](l *Library, uuid string, question func(*device, nvml.Device) (T, error)) (T, error) {
	return askThrough(l, uuid, func(d *device) gate { return d.calls }, question)
}

func askThrough[T any](l *Library, uuid string, gateOf func(*device) gate, question func(*device, nvml.Device) (T, error)) (T, error) {
	var none T
	d, err := l.find(uuid)
	if err != nil {
		return none, err
	} else if d.divided {
		return none, errDivided
	}
	return askDevice(l, d, gateOf(d), question)
}

func (l *Library) find(uuid string) (*device, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch d := l.devices[uuid]; {
	case d != nil:
		return d, nil
	case errors.Is(l.absence, ErrLost) && strings.HasPrefix(uuid, "MIG-"):
		return nil, ErrDestroyed
	}
	return nil, l.absence
}

func askDevice[T any](l *Library, d *device, g gate, question func(*device, nvml.Device) (T, error)) (T, error) {
	var none T
	return inSession(d.session, g, l.callDeadline, func() (T, error) {
		handle, err := d.attach()
		if err != nil {
			return none, err
		}
		answer, err := question(d, handle)
		if err != nil && !errors.Is(err, errors.ErrUnsupported) {
			d.handle.Store(nil) // a card that comes back may have a new one
		}
		return answer, err
	})
}
