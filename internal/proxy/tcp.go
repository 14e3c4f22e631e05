package proxy

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"time"
)

func (p *Proxy) serveTCP() { Accept(p.listener, p.handleTCP) }

// handleTCP wakes the service at the first byte, so that a check that only connects does not.
func (p *Proxy) handleTCP(client net.Conn) {
	first := make([]byte, 1)
	_ = client.SetReadDeadline(time.Now().Add(max(stall, p.After)))
	if _, err := client.Read(first); err != nil {
		return
	}
	// A client that has sent all and closed looks like one that has hung up, so both keep their place.
	s, err := p.admit(context.Background(), holdNothing)
	if err != nil {
		return
	}
	conn, err := s.dial(context.Background())
	if err != nil {
		p.leave()
		return
	}
	t := p.follow(&tunnel{ReadWriteCloser: conn})
	p.leave()
	client = p.tunnelClient(client)
	Join(client, io.MultiReader(bytes.NewReader(first), client), t)
}

// Accept handles each connection and closes it, until the listener is closed.
func Accept(listener net.Listener, handle func(net.Conn)) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(100 * time.Millisecond) // out of descriptors, which passes
			continue
		}
		go func() {
			defer func() { _ = conn.Close() }()
			handle(conn)
		}()
	}
}

// HalfCloser is a connection whose sending side can end first.
type HalfCloser interface {
	io.ReadWriteCloser
	CloseWrite() error
}

// Join copies both ways until the server has ended its side. A client may end its own first, and still gets the answer.
func Join(client io.WriteCloser, fromClient io.Reader, server HalfCloser) {
	var sending sync.WaitGroup
	sending.Go(func() {
		if _, err := io.Copy(server, fromClient); err != nil {
			_ = server.Close()
		}
		_ = server.CloseWrite()
	})
	_, _ = io.Copy(client, server)
	_, _ = client.Close(), server.Close()
	sending.Wait()
}
