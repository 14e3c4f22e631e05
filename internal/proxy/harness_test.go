package proxy

import (
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/bubble"
)

const (
	after       = 10 * time.Minute
	wakeTimeout = 5 * time.Minute
	// socketBuffer is how much a connection takes that nobody reads.
	socketBuffer = 16 << 10
)

// service is a proxy on synctest's clock. The test plays the driver, and handler is what each attempt runs.
type service struct {
	*Proxy
	t       *testing.T
	port    *memoryPort
	handler http.Handler
	// client speaks HTTP/1.1, or h2c in that half of inBothVersions.
	client *http.Client

	attempt context.Context
	kill    func()

	seenMu   sync.Mutex
	loopback *memoryPort
	seen     []string
}

func withService(t *testing.T, config Config, handler http.HandlerFunc, test func(*testing.T, *service)) {
	bubble.Test(t, func(t *testing.T) {
		s := &service{t: t, port: newMemoryPort(context.Background()), handler: handler, kill: func() {}}
		config.After, config.WakeTimeout, config.IgnorePaths = after, wakeTimeout, []string{"/health", "/metrics"}
		config.IgnorePaths, config.IgnorePrefixes = append(config.IgnorePaths, "/tags"), []string{"/heartbeat/"}
		s.Proxy = Serve(s.port, config)
		s.client = &http.Client{Transport: &http.Transport{
			DialContext: func(context.Context, string, string) (net.Conn, error) { return s.dial(), nil },
		}}
		t.Cleanup(func() {
			s.kill()
			s.Close()
			time.Sleep(2 * abandoned) // a goroutine that outlasts this fails the test
		})
		test(t, s)
	})
}

func inBothVersions(t *testing.T, handler http.HandlerFunc, test func(*testing.T, *service)) {
	t.Run("http1", func(t *testing.T) { withService(t, Config{}, handler, test) })
	t.Run("h2c", func(t *testing.T) {
		withService(t, Config{}, handler, func(t *testing.T, s *service) {
			transport := s.client.Transport.(*http.Transport)
			transport.Protocols = new(http.Protocols)
			transport.Protocols.SetUnencryptedHTTP2(true)
			transport.HTTP2 = &http.HTTP2Config{MaxReceiveBufferPerStream: 4 * socketBuffer}
			test(t, s)
		})
	})
}

func (s *service) dial() net.Conn {
	conn, err := s.port.Dial()
	must.NoError(s.t, err)
	context.AfterFunc(s.t.Context(), func() { _ = conn.Close() })
	return conn
}

// send writes to a new connection, and leaves it open.
func (s *service) send(text string) net.Conn {
	conn := s.dial()
	_, err := io.WriteString(conn, text)
	must.NoError(s.t, err)
	synctest.Wait()
	return conn
}

// start runs an attempt, whose connections all break when it is killed, as a process's do.
func (s *service) start() {
	s.startWith(func(l net.Listener) {
		server := &http.Server{Protocols: new(http.Protocols), ErrorLog: quiet, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			s.seenMu.Lock()
			s.seen = append(s.seen, r.URL.Path)
			s.seenMu.Unlock()
			s.handler.ServeHTTP(w, r)
		})}
		server.Protocols.SetHTTP1(true)
		server.Protocols.SetUnencryptedHTTP2(true)
		_ = server.Serve(l)
	})
}

func (s *service) startWith(serve func(net.Listener)) {
	s.attempt, s.kill = context.WithCancel(context.Background())
	loopback := newMemoryPort(s.attempt)
	s.seenMu.Lock()
	s.loopback = loopback
	s.seenMu.Unlock()
	go serve(loopback)
	s.Started(s.attempt, s.dialProgram)
	synctest.Wait()
}

func (s *service) dialProgram(context.Context) (net.Conn, error) {
	s.seenMu.Lock()
	defer s.seenMu.Unlock()
	return s.loopback.Dial()
}

func mayCut() *atomic.Bool {
	may := new(atomic.Bool)
	may.Store(true)
	return may
}

// sleep does what the supervisor does for a yield, and returns how long the requests held it up.
func (s *service) sleep() time.Duration {
	began := time.Now()
	s.Drain(s.attempt, mayCut(), false)
	took := time.Since(began)
	s.Shut(false)
	s.kill()
	s.Asleep("")
	synctest.Wait()
	return took
}

// settled is the state once everything has got as far as it can.
func (s *service) settled() State {
	synctest.Wait()
	return s.State()
}

func (s *service) wanted() bool { return !s.settled().Wanted.IsZero() }

// paths are those of all requests that reached any attempt.
func (s *service) paths() []string {
	s.seenMu.Lock()
	defer s.seenMu.Unlock()
	return s.seen
}

type reply struct {
	Status int
	Body   string
}

// do has status 0 and the error's text for a request that failed, even in the middle of its answer.
func (s *service) do(ctx context.Context, method, path string, body io.Reader) reply {
	request, _ := http.NewRequestWithContext(ctx, method, "http://service"+path, body)
	response, err := s.client.Do(request)
	if err != nil {
		return reply{Body: err.Error()}
	}
	defer func() { _ = response.Body.Close() }()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		return reply{Body: err.Error()}
	}
	return reply{response.StatusCode, string(text)}
}

func (s *service) get(path string) reply { return s.do(s.t.Context(), http.MethodGet, path, nil) }

// ask posts in the background.
func (s *service) ask(ctx context.Context, path, body string) <-chan reply {
	answer := make(chan reply, 1)
	go func() { answer <- s.do(ctx, http.MethodPost, path, strings.NewReader(body)) }()
	synctest.Wait()
	return answer
}

func ok(body string) reply { return reply{http.StatusOK, body} }

func refused(t *testing.T, r reply, reason string) {
	t.Helper()
	must.Eq(t, http.StatusServiceUnavailable, r.Status, must.Sprint(r.Body))
	must.StrContains(t, r.Body, reason)
}

// echo answers with the path and the body.
func echo(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	_, _ = io.WriteString(w, r.URL.Path+string(body))
}

// dots streams so many, with a pause after each.
func dots(count int, pause time.Duration) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		for range count {
			_, _ = io.WriteString(w, ".")
			w.(http.Flusher).Flush()
			time.Sleep(pause)
		}
	}
}

// flood writes until that fails.
func flood(w io.Writer) {
	for block := make([]byte, socketBuffer); ; {
		if _, err := w.Write(block); err != nil {
			return
		}
	}
}

// closedWithin reads to the end of the connection, and returns what came.
func closedWithin(t *testing.T, conn net.Conn, limit time.Duration) string {
	t.Helper()
	_ = conn.SetReadDeadline(time.Now().Add(limit + time.Second)) // fails if it is closed already
	text, err := io.ReadAll(io.LimitReader(conn, 100*socketBuffer))
	must.NoError(t, err)
	must.Less(t, 100*socketBuffer, len(text), must.Sprint("it is still sending"))
	return string(text)
}
