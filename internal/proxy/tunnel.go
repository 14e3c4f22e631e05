package proxy

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"sync/atomic"
	"time"
)

// tunnel is the service's end of a WebSocket or a TCP connection. Its bytes are use, and its being open is not.
type tunnel struct {
	io.ReadWriteCloser
	proxy *Proxy
	used  atomic.Int64
	// subscription is true of the event stream that answers a GET. It keeps the service awake, but holds up no neighbour once it is silent.
	subscription bool
	// open ends at Close.
	open  context.Context
	close context.CancelFunc
	// The frames are nil unless it is a WebSocket.
	in, out *frames
}

// follow counts the tunnel until it is closed.
func (p *Proxy) follow(t *tunnel) *tunnel {
	t.proxy = p
	t.open, t.close = context.WithCancel(context.Background())
	t.used.Store(time.Now().UnixNano())
	p.mu.Lock()
	defer p.mu.Unlock()
	p.tunnels[t] = struct{}{}
	return t
}

func (t *tunnel) lastUse() time.Time { return time.Unix(0, t.used.Load()) }

func (t *tunnel) isActive() bool { return time.Since(t.lastUse()) < min(t.proxy.After, longestPause) }

func (t *tunnel) note(f *frames, passed []byte) (isUse bool) {
	if isUse = len(passed) > 0 && (f == nil || f.haveData(passed)); isUse {
		t.used.Store(time.Now().UnixNano())
	}
	return isUse
}

func (t *tunnel) Read(b []byte) (int, error) {
	n, err := t.ReadWriteCloser.Read(b)
	t.note(t.out, b[:n])
	return n, err
}

// Write wakes a service that has parked with the tunnel open.
func (t *tunnel) Write(b []byte) (int, error) {
	p, isUse := t.proxy, t.note(t.in, b)
	p.mu.Lock()
	held := p.holdsTunnels
	if p.mu.Unlock(); isUse && held {
		if _, err := p.await(t.open, holdNothing); err != nil {
			return 0, err
		}
		defer p.leave()
	}
	return t.ReadWriteCloser.Write(b)
}

// CloseWrite lets a client end its side first, and still get the answer.
func (t *tunnel) CloseWrite() error {
	if half, can := t.ReadWriteCloser.(interface{ CloseWrite() error }); can {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}

func (t *tunnel) Close() error {
	p := t.proxy
	t.close()
	p.mu.Lock()
	defer p.mu.Unlock()
	if t.subscription {
		t.used.Store(time.Now().UnixNano())
	}
	if delete(p.tunnels, t); t.lastUse().After(p.state.LastUse) {
		p.state.LastUse = t.lastUse()
	}
	return t.ReadWriteCloser.Close()
}

// frames follows one direction of a WebSocket, so that pings keep nothing awake.
type frames struct {
	header  []byte
	left    uint64
	control bool
}

// haveData reports whether any of these next bytes belongs to a message.
func (f *frames) haveData(b []byte) (data bool) {
	for len(b) > 0 {
		if skip := min(f.left, uint64(len(b))); skip > 0 {
			f.left, b = f.left-skip, b[skip:]
		} else {
			f.header, b = append(f.header, b[0]), b[1:]
			f.control = f.header[0]&0x08 != 0
			f.endHeader()
		}
		data = data || !f.control
	}
	return data
}

// endHeader takes the frame's length once its header is whole. RFC 6455 has the layout.
func (f *frames) endHeader() {
	if len(f.header) < 2 {
		return
	}
	length, mask := uint64(f.header[1]&0x7f), uint64(f.header[1]>>7)*4
	switch {
	case length == 126 && len(f.header) == 4:
		length = uint64(binary.BigEndian.Uint16(f.header[2:]))
	case length == 127 && len(f.header) == 10:
		length = binary.BigEndian.Uint64(f.header[2:])
	case length >= 126:
		return
	}
	f.header, f.left = f.header[:0], length+mask
}
