package proxy

import (
	"context"
	"net"
)

// memoryPort is a listener that synctest can wait on. Its connections break when its life ends.
type memoryPort struct {
	life, open context.Context
	shut       func()
	arrived    chan net.Conn
}

func newMemoryPort(life context.Context) *memoryPort {
	open, shut := context.WithCancel(life)
	return &memoryPort{life, open, shut, make(chan net.Conn)}
}

func (p *memoryPort) Addr() net.Addr { return new(net.TCPAddr) }
func (p *memoryPort) Close() error   { p.shut(); return nil }

func (p *memoryPort) Accept() (net.Conn, error) {
	select {
	case conn := <-p.arrived:
		return conn, nil
	case <-p.open.Done():
		return nil, net.ErrClosed
	}
}

func (p *memoryPort) Dial() (net.Conn, error) {
	client, clientSide := net.Pipe()
	server, serverSide := net.Pipe()
	select {
	case p.arrived <- server:
	case <-p.open.Done():
		return nil, net.ErrClosed
	}
	go carry(clientSide, serverSide)
	go carry(serverSide, clientSide)
	context.AfterFunc(p.life, func() { _ = server.Close() })
	return client, nil
}

// carry gives a pipe the buffer that a socket has.
func carry(from, to net.Conn) {
	const packet = 1 << 10
	packets := make(chan []byte, socketBuffer/packet)
	go func() {
		for b := range packets {
			if _, err := to.Write(b); err != nil {
				_ = from.Close()
			}
		}
		_ = to.Close()
	}()
	defer close(packets)
	for {
		b := make([]byte, packet)
		n, err := from.Read(b)
		if err != nil {
			return
		}
		packets <- b[:n]
	}
}
