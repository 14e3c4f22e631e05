package proxy

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"time"
)

// server is the service's program, from a start or a restore until it next sleeps.
type server struct {
	dial      Dialer
	readyPath string
	// A request goes on in the version of HTTP that it came in.
	http1, h2c *http.Transport
	// work ends the requests in flight, and streams ends the answers on ignored paths, which outlast parking.
	work, streams context.Context
	endWork       context.CancelFunc
	// draining is guarded by the proxy's lock.
	draining bool
}

func newServer(dial Dialer, readyPath string) *server {
	s := &server{dial: dial, readyPath: readyPath}
	s.work, s.endWork = context.WithCancel(context.Background())
	connect := func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx) }
	// Each request gets a new connection. On one that the server closes just then, it would be lost, or be sent twice.
	s.http1 = &http.Transport{DialContext: connect, DisableCompression: true, DisableKeepAlives: true}
	s.h2c = &http.Transport{DialContext: connect, DisableCompression: true, Protocols: new(http.Protocols)}
	s.h2c.Protocols.SetUnencryptedHTTP2(true)
	return s
}

func (s *server) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.ProtoMajor == 2 {
		return s.h2c.RoundTrip(r)
	}
	return s.http1.RoundTrip(r)
}

// awaitReady asks less often as time passes, so that it adds about 5% to a start and does not fill the service's log.
func (s *server) awaitReady(attempt context.Context, tell func(error)) bool {
	for began := time.Now(); s.work.Err() == nil; {
		err := s.whyUnready(attempt)
		if err == nil {
			return true
		}
		tell(err)
		select {
		case <-attempt.Done():
			return false
		case <-time.After(min(max(2*time.Millisecond, time.Since(began)/20), 100*time.Millisecond)):
		}
	}
	return false
}

func (s *server) whyUnready(attempt context.Context) error {
	ctx, cancel := context.WithTimeout(attempt, 5*time.Second)
	defer cancel()
	if s.readyPath == "" {
		conn, err := s.dial(ctx)
		if err != nil {
			return err
		}
		return conn.Close()
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://127.0.0.1"+s.readyPath, nil)
	if err != nil {
		return err
	}
	response, err := s.RoundTrip(request)
	if err != nil {
		return err
	}
	if _ = response.Body.Close(); response.StatusCode != http.StatusOK {
		return fmt.Errorf("its sleep.ready_path %q answers %d, and not 200", s.readyPath, response.StatusCode)
	}
	return nil
}

func bareGET(path string) *http.Request {
	return &http.Request{Method: http.MethodGet, URL: &url.URL{Scheme: "http", Host: "127.0.0.1", Path: path}, Header: http.Header{}}
}
