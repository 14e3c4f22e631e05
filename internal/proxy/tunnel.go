package proxy

import (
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
	// The frames are nil unless it is a WebSocket.
	in, out *frames
}

func (p *Proxy) newTunnel(conn io.ReadWriteCloser, webSocket bool) *tunnel {
	t := &tunnel{ReadWriteCloser: conn, proxy: p}
	if t.used.Store(time.Now().UnixNano()); webSocket {
		t.in, t.out = new(frames), new(frames)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.tunnels[t] = struct{}{}
	return t
}

func (t *tunnel) lastUse() time.Time { return time.Unix(0, t.used.Load()) }

func (t *tunnel) note(f *frames, passed []byte) {
	if len(passed) > 0 && (f == nil || f.haveData(passed)) {
		t.used.Store(time.Now().UnixNano())
	}
}

func (t *tunnel) Read(b []byte) (int, error) {
	n, err := t.ReadWriteCloser.Read(b)
	t.note(t.out, b[:n])
	return n, err
}

func (t *tunnel) Write(b []byte) (int, error) {
	t.note(t.in, b)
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
	p.mu.Lock()
	defer p.mu.Unlock()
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
