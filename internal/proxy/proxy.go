// Package proxy stands before a service that sleeps. It holds requests while
// the service wakes, and knows when it is in use. It decides neither.
package proxy

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"golang.org/x/net/netutil"
)

const (
	// MaxWaiting bounds the requests that wait for a wake, and maxConnections all that a client can make the proxy hold.
	MaxWaiting     = 256
	maxConnections = 4096
	// longestPause is how long a silent WebSocket or TCP connection may still be in the middle of something.
	longestPause = 30 * time.Second
	// failureLasts is finite, or a load balancer that has dropped the service would never send the request that mends it.
	failureLasts = time.Minute
)

// Config is a job's `sleep` block. It is part of the task's record.
type Config struct {
	// Address is where clients connect.
	Address     string        `json:"address"`
	TCP         bool          `json:"tcp"`
	ReadyPath   string        `json:"ready_path"`
	IgnorePaths []string      `json:"ignore_paths"`
	After       time.Duration `json:"after_ns"`
	WakeTimeout time.Duration `json:"wake_timeout_ns"`
}

// State is what the proxy knows of the service's use.
type State struct {
	// Wanted is when the latest of the waiting requests came, and zero with none.
	Wanted  time.Time `json:"wanted"`
	Busy    bool      `json:"busy"`
	LastUse time.Time `json:"last_use"`
	// Ready is when the latest attempt first answered, and zero if it has not.
	Ready time.Time `json:"ready"`
}

// Dialer connects to a port on the service's loopback.
type Dialer func(ctx context.Context, port int) (net.Conn, error)

// Proxy is one service's port.
type Proxy struct {
	Config
	// Wake has a value when the State has news that should not wait.
	Wake <-chan struct{}

	wake     chan struct{}
	dial     Dialer
	listener net.Listener

	mu sync.Mutex
	// server is nil between attempts. open is true while requests pass.
	server   *server
	open     bool
	state    State
	waiters  map[*waiter]struct{}
	inFlight int
	tunnels  map[*tunnel]struct{}
	slept    bool
	// unproven is true from a first start until an attempt has been ready.
	unproven bool
	ended    bool
	failure  error
	failedAt time.Time
}

// Serve takes over the listener.
func Serve(listener net.Listener, config Config, dial Dialer) *Proxy {
	wake := make(chan struct{}, 1)
	p := &Proxy{
		Config: config, Wake: wake, wake: wake, dial: dial, listener: stallListener{netutil.LimitListener(listener, maxConnections)},
		waiters: map[*waiter]struct{}{}, tunnels: map[*tunnel]struct{}{},
	}
	if config.TCP {
		go p.serveTCP()
	} else {
		go p.serveHTTP()
	}
	return p
}

// State is as of now.
func (p *Proxy) State() State {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.state
	s.Busy = p.inFlight > 0
	for t := range p.tunnels {
		last := t.lastUse()
		s.Busy = s.Busy || time.Since(last) < min(p.After, longestPause)
		if last.After(s.LastUse) {
			s.LastUse = last
		}
	}
	if len(p.waiters) == 0 {
		s.Wanted = time.Time{}
	}
	return s
}

// Started lets requests pass once the attempt on this port is ready, and until the context ends.
func (p *Proxy) Started(attempt context.Context, port int) {
	s := newServer(p, port)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.server, p.open, p.state.Ready, p.unproven = s, false, time.Time{}, p.unproven || !p.slept
	context.AfterFunc(attempt, func() {
		s.close()
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.server == s {
			p.server, p.open = nil, false
		}
	})
	go func() {
		if !s.awaitReady(attempt) {
			return
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.server == s && !s.draining {
			p.open, p.failure, p.state.Ready, p.unproven = true, nil, time.Now(), false
			p.inFlight += len(p.waiters)
			p.answerWaiters(s, nil)
		}
	}()
}

// Drain holds new requests back, and returns when those in flight have ended, or have had as long as a wake may take.
func (p *Proxy) Drain(attempt context.Context) {
	p.mu.Lock()
	if p.open, p.slept = false, true; p.server != nil {
		p.server.draining = true
	}
	p.mu.Unlock()
	for deadline := time.Now().Add(p.WakeTimeout); p.State().Busy && attempt.Err() == nil && time.Now().Before(deadline); {
		time.Sleep(10 * time.Millisecond)
	}
}

// Asleep lets health checks pass. A failure is why the waiting requests will not be served.
func (p *Proxy) Asleep(failure string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.slept = true; failure != "" {
		p.failure, p.failedAt = errors.New(failure), time.Now()
		p.answerWaiters(nil, p.failure)
	}
}

// Close frees the port, for a task that has ended.
func (p *Proxy) Close() {
	_ = p.listener.Close()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ended = true
	p.answerWaiters(nil, errEnded)
}
