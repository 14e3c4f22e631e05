package gpu

import (
	"context"
	"math"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

const (
	// eventWait is how long a listener can take to notice that it should end.
	// Each return from C wakes the Go runtime, so shorter waits cost CPU.
	eventWait = 5 * time.Second
	// relistenAfter keeps the listener of a lost card from spinning.
	relistenAfter = 250 * time.Millisecond
)

// Faults reports every XID of all cards, also those discovered later. The channel
// is closed when ctx ends, and is quiet for cards that have no events. Under MIG,
// an XID has the UUID of the instance that NVML puts it on, or else the parent's.
func (l *Library) Faults(ctx context.Context) <-chan Fault {
	// Listeners have a channel of their own: a hung one must not delay the close.
	heard, faults := make(chan Fault), make(chan Fault)
	go func() {
		defer close(faults)
		listening := map[*device]bool{}
		for ctx.Err() == nil {
			l.mu.Lock()
			for _, d := range l.devices {
				if d.has.events && d.parent == nil && !listening[d] {
					listening[d] = true
					go l.keepListening(ctx, d, heard)
				}
			}
			changed := l.changed
			l.mu.Unlock()

			select {
			case fault := <-heard:
				send(ctx, faults, fault)
			case <-changed:
			case <-ctx.Done():
			}
		}
	}()
	return faults
}

// keepListening needs no deadline: nothing waits for it, and a hang costs only its one thread.
func (l *Library) keepListening(ctx context.Context, d *device, faults chan<- Fault) {
	for l.lists(d) && !unsupported(l.listen(ctx, d, faults)) {
		select {
		case <-time.After(relistenAfter):
		case <-ctx.Done():
			return
		}
	}
}

func (l *Library) lists(d *device) bool {
	listed, _ := l.find(d.card.UUID)
	return listed == d
}

// struck returns the UUIDs of what an event on a card concerns.
func (l *Library) struck(d *device, event nvml.EventData) (uuids []string) {
	if !d.divided || event.GpuInstanceId == math.MaxUint32 {
		return []string{d.card.UUID}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for uuid, instance := range l.devices {
		if instance.parent == d && instance.card.MIG.GPUInstance == int(event.GpuInstanceId) {
			uuids = append(uuids, uuid)
		}
	}
	return uuids
}

// listen relays the card's faults until ctx ends, the card is no longer listed, or NVML fails or is shut down.
func (l *Library) listen(ctx context.Context, d *device, faults chan<- Fault) nvml.Return {
	if !d.enter() {
		return nvml.ERROR_UNINITIALIZED
	}
	defer d.leave()
	handle, ret := d.nvml.DeviceGetHandleByUUID(d.card.UUID)
	if ret != nvml.SUCCESS {
		return ret
	}
	set, ret := d.nvml.EventSetCreate()
	if ret != nvml.SUCCESS {
		return ret
	}
	defer func() { _ = set.Free() }()
	if ret := handle.RegisterEvents(nvml.EventTypeXidCriticalError, set); ret != nvml.SUCCESS {
		return ret
	}
	for ctx.Err() == nil && !d.closed.Load() && l.lists(d) {
		switch event, ret := set.Wait(uint32(eventWait.Milliseconds())); {
		case ret == nvml.ERROR_TIMEOUT:
		case ret != nvml.SUCCESS:
			return ret
		case l.lists(d):
			for _, uuid := range l.struck(d, event) {
				send(ctx, faults, Fault{UUID: uuid, XID: int(event.EventData)})
			}
		}
	}
	return nvml.SUCCESS
}

func send(ctx context.Context, faults chan<- Fault, fault Fault) {
	select {
	case faults <- fault:
	case <-ctx.Done():
	}
}
