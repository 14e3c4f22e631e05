package proxy

import (
	"bufio"
	"net"
	"net/http"
	"sync"
	"time"
)

// This file sets how long a client is waited for. A stream may last, but a stalled client may not.

const (
	// stall is how long a client may send or take nothing while it is expected to.
	stall = time.Minute
	// slowestByte lets an upload be as slow as 1 kB a second.
	slowestByte = time.Millisecond
	// abandoned ends a tunnel on which not even a ping passes. It is long, as an answer may be.
	abandoned = time.Hour
)

// stallListener accepts connections whose writes fail once the client has stopped reading.
type stallListener struct{ net.Listener }

func (l stallListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return stallConn{conn}, nil
}

type stallConn struct{ net.Conn }

func (c stallConn) Write(b []byte) (int, error) {
	_ = c.SetWriteDeadline(time.Now().Add(stall))
	return c.Conn.Write(b)
}

// tunnelClient is the client's end of a tunnel. Its read fails after a silence both ways.
type tunnelClient struct {
	net.Conn
	silence time.Duration
}

func (p *Proxy) tunnelClient(conn net.Conn) net.Conn {
	return tunnelClient{conn, max(abandoned, p.After)}
}

func (c tunnelClient) Read(b []byte) (int, error) {
	_ = c.SetReadDeadline(time.Now().Add(c.silence))
	return c.Conn.Read(b)
}

func (c tunnelClient) Write(b []byte) (int, error) {
	_ = c.SetReadDeadline(time.Now().Add(c.silence))
	return c.Conn.Write(b)
}

// client is one request's body and its answer.
type client struct {
	http.ResponseWriter
	proxy   *Proxy
	request *http.Request
	control *http.ResponseController
	// turn is held during a read of the body.
	turn      chan struct{}
	closeBody func() error

	mu sync.Mutex
	// patience is how long the next read may take, and due is when the one under way fails.
	patience time.Duration
	due      time.Time
	// ended guards control: the transport may still read after the handler, when using it would panic.
	ended bool
}

func (p *Proxy) newClient(w http.ResponseWriter, r *http.Request) *client {
	c := &client{ResponseWriter: w, proxy: p, request: r, control: http.NewResponseController(w), turn: make(chan struct{}, 1), patience: stall}
	_ = c.control.EnableFullDuplex() // HTTP/2 always is
	c.closeBody = sync.OnceValue(func() error {
		if r.ProtoMajor == 2 || r.Body == http.NoBody {
			return r.Body.Close()
		}
		// In HTTP/1, closing reads the rest, to get to the next request.
		_, err := c.receive(func() (int, error) { return 0, r.Body.Close() })
		return err
	})
	return c
}

func (c *client) Unwrap() http.ResponseWriter { return c.ResponseWriter }
func (c *client) Close() error                { return c.closeBody() }

func (c *client) Read(b []byte) (int, error) {
	return c.receive(func() (int, error) { return c.request.Body.Read(b) })
}

func (c *client) receive(read func() (int, error)) (int, error) {
	c.turn <- struct{}{}
	defer func() { <-c.turn }()
	c.mu.Lock()
	c.setDue(time.Now().Add(c.patience))
	c.mu.Unlock()

	n, err := read()

	c.mu.Lock()
	defer c.mu.Unlock()
	earned := time.Duration(n) * slowestByte
	if n > 0 && c.request.ContentLength < 0 {
		earned = stall // a stream has no pace to keep
	}
	c.patience = min(stall, time.Until(c.due)+earned)
	c.setDue(time.Time{})
	return n, err
}

// setDue needs c.mu.
func (c *client) setDue(due time.Time) {
	if c.due = due; !c.ended {
		_ = c.control.SetReadDeadline(due)
	}
}

// Write passes each part of an answer on at once.
func (c *client) Write(b []byte) (int, error) {
	c.mu.Lock()
	if !c.due.IsZero() && c.request.ContentLength < 0 {
		c.setDue(time.Now().Add(stall)) // in a stream both ways, the client may just listen
	}
	c.mu.Unlock()
	if c.request.ProtoMajor == 2 { // one stream can stall on a connection that does not
		_ = c.control.SetWriteDeadline(time.Now().Add(stall))
		defer func() { _ = c.control.SetWriteDeadline(time.Time{}) }()
	}
	n, err := c.ResponseWriter.Write(b)
	if err == nil {
		err = c.control.Flush()
	}
	return n, err
}

// Hijack is called for an upgrade.
func (c *client) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := c.control.Hijack()
	if err != nil {
		return nil, nil, err
	}
	return c.proxy.tunnelClient(conn), buffered, nil
}

// end drops the connection if the body never came, or its rest would be taken for the next request.
func (c *client) end() {
	err := c.Close()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended = true; err != nil {
		panic(http.ErrAbortHandler)
	}
}
