package proxy

import (
	"context"
	"net"
	"net/http"
	"time"
)

// server is one attempt of the service.
type server struct {
	dial      func(context.Context) (net.Conn, error)
	readyPath string
	// A request goes on in the version of HTTP that it came in.
	http1, h2c *http.Transport
	// draining is guarded by the proxy's lock.
	draining bool
}

func newServer(p *Proxy, port int) *server {
	s := &server{readyPath: p.ReadyPath, dial: func(ctx context.Context) (net.Conn, error) { return p.dial(ctx, port) }}
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) { return s.dial(ctx) }
	// Each request gets a new connection. On one that the server closes just then, it would be lost, or be sent twice.
	s.http1 = &http.Transport{DialContext: dial, DisableCompression: true, DisableKeepAlives: true}
	s.h2c = &http.Transport{DialContext: dial, DisableCompression: true, Protocols: new(http.Protocols)}
	s.h2c.Protocols.SetUnencryptedHTTP2(true)
	return s
}

func (s *server) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.ProtoMajor == 2 {
		return s.h2c.RoundTrip(r)
	}
	return s.http1.RoundTrip(r)
}

func (s *server) close() { s.h2c.CloseIdleConnections() }

// awaitReady asks less often as time passes, so that it adds about 5% to a start and does not fill the service's log.
func (s *server) awaitReady(attempt context.Context) bool {
	for began := time.Now(); !s.ready(attempt); {
		select {
		case <-attempt.Done():
			return false
		case <-time.After(min(max(2*time.Millisecond, time.Since(began)/20), 100*time.Millisecond)):
		}
	}
	return true
}

func (s *server) ready(attempt context.Context) bool {
	ctx, cancel := context.WithTimeout(attempt, 5*time.Second)
	defer cancel()
	if s.readyPath == "" {
		conn, err := s.dial(ctx)
		return err == nil && conn.Close() == nil
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://127.0.0.1"+s.readyPath, nil)
	if err != nil {
		return false
	}
	response, err := s.RoundTrip(request)
	if err != nil {
		return false
	}
	_ = response.Body.Close()
	return response.StatusCode == http.StatusOK
}
