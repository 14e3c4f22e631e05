package gpu

import (
	"context"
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
// is closed when ctx ends, and is quiet for cards that have no events.
func (l *Library) Faults(ctx context.Context) <-chan Fault {
	// Listeners have a channel of their own: a hung one must not delay the close.
	heard, faults := make(chan Fault), make(chan Fault)
	go func() {
		defer close(faults)
		listening := map[*device]bool{}
		for ctx.Err() == nil {
			l.mu.Lock()
			for _, d := range l.devices {
				if d.has.events && !listening[d] {
					listening[d] = true
					go l.keepListening(ctx, d, heard)
				}
			}
			grew := l.grew
			l.mu.Unlock()

			select {
			case fault := <-heard:
				send(ctx, faults, fault)
			case <-grew:
			case <-ctx.Done():
			}
		}
	}()
	return faults
}

// keepListening needs no deadline: nothing waits for it, and a hang costs only its one thread.
func (l *Library) keepListening(ctx context.Context, d *device, faults chan<- Fault) {
	for l.session.Load() == d.session && !unsupported(d.listen(ctx, faults)) {
		select {
		case <-time.After(relistenAfter):
		case <-ctx.Done():
			return
		}
	}
}

// listen relays the card's faults until ctx ends, or NVML fails or is shut down.
func (d *device) listen(ctx context.Context, faults chan<- Fault) nvml.Return {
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
	for ctx.Err() == nil && !d.closed.Load() {
		switch event, ret := set.Wait(uint32(eventWait.Milliseconds())); {
		case ret == nvml.ERROR_TIMEOUT:
		case ret != nvml.SUCCESS:
			return ret
		default:
			send(ctx, faults, Fault{UUID: d.card.UUID, XID: int(event.EventData)})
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
