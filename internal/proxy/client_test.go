package proxy

import (
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/shoenig/test/must"
	"golang.org/x/net/websocket"
)

func TestASilentClientIsDropped(t *testing.T) {
	const halfABody = " HTTP/1.1\r\nHost: s\r\nContent-Length: 9\r\n\r\nhalf"
	for name, sent := range map[string]string{
		"before its request":          "",
		"in its headers":              "GET / HTTP/1.1\r\nHost:",
		"in its body":                 "POST /" + halfABody,
		"in its body to a check":      "POST /health" + halfABody,
		"in a body that nobody wants": "POST /early" + halfABody,
		"in a chunked body":           "POST / HTTP/1.1\r\nHost: s\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n",
	} {
		handler := func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != "/early" {
				echo(w, r)
			}
		}
		for state, prepare := range map[string]func(*service){"awake": (*service).start, "asleep": func(s *service) { s.Asleep("") }} {
			t.Run(name+", "+state, func(t *testing.T) {
				withService(t, Config{}, handler, func(t *testing.T, s *service) {
					prepare(s)
					limit := stall
					if state == "asleep" && strings.Contains(sent, "chunked") {
						limit += wakeTimeout // such a body is not read while it waits
					}
					closedWithin(t, s.send(sent), limit)
					must.False(t, s.settled().Busy)
					must.False(t, s.wanted())
				})
			})
		}
	}
}

func TestAnUploadMayBeSlowButNotDrip(t *testing.T) {
	upload := func(s *service, piece int) reply {
		const pieces = 20
		body, sending := io.Pipe()
		go func() {
			for range pieces {
				time.Sleep(stall / 2)
				_, _ = sending.Write(make([]byte, piece))
			}
			_ = sending.Close()
		}()
		request, _ := http.NewRequest(http.MethodPost, "http://service/", body)
		request.ContentLength = int64(pieces * piece)
		response, err := s.client.Do(request)
		if err != nil {
			return reply{}
		}
		_ = response.Body.Close()
		return reply{Status: response.StatusCode}
	}
	inBothVersions(t, echo, func(t *testing.T, s *service) {
		s.start()
		must.Eq(t, ok(""), upload(s, 32<<10))
		began := time.Now()
		must.NotEq(t, ok(""), upload(s, 1))
		must.Less(t, 3*stall, time.Since(began))
		must.False(t, s.settled().Busy)
	})
}

func TestAClientThatStopsReadingIsDropped(t *testing.T) {
	download := func(w http.ResponseWriter, _ *http.Request) {
		// Without a length, ReverseProxy's flusher may wait on a mutex, which stops synctest's clock.
		w.Header().Set("Content-Length", "1000000000")
		flood(w)
	}
	inBothVersions(t, download, func(t *testing.T, s *service) {
		s.start()
		response, err := s.client.Get("http://service/")
		must.NoError(t, err)
		defer func() { _ = response.Body.Close() }()
		time.Sleep(stall - time.Second)
		must.True(t, s.settled().Busy)
		time.Sleep(time.Second)
		must.False(t, s.settled().Busy)
	})
}

func TestAClientThatReadsNoAnswerToItsChecksIsDropped(t *testing.T) {
	withService(t, Config{}, echo, func(t *testing.T, s *service) {
		s.Asleep("")
		conn := s.dial()
		must.NoError(t, conn.SetWriteDeadline(time.Now().Add(2*stall)))
		_, err := io.WriteString(conn, strings.Repeat("GET /health HTTP/1.1\r\nHost: s\r\n\r\n", socketBuffer))
		must.ErrorIs(t, err, io.ErrClosedPipe)
	})
}

func TestAClientMayJustListenInAStreamBothWays(t *testing.T) {
	duplex := func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).EnableFullDuplex()
		dots(10, stall/2)(w, r)
		echo(w, r)
	}
	inBothVersions(t, duplex, func(t *testing.T, s *service) {
		s.start()
		body, sending := io.Pipe()
		time.AfterFunc(5*stall, func() { _, _ = io.WriteString(sending, "thanks"); _ = sending.Close() })
		must.Eq(t, ok("........../thanks"), s.do(t.Context(), http.MethodPost, "/", body))
	})
}

// inBothTunnels connects a client to serve, over a WebSocket and in tcp mode.
func inBothTunnels(t *testing.T, serve func(net.Conn), test func(*testing.T, *service, net.Conn)) {
	t.Run("websocket", func(t *testing.T) {
		withService(t, Config{}, websocket.Handler(func(ws *websocket.Conn) { serve(ws) }).ServeHTTP, func(t *testing.T, s *service) {
			s.start()
			test(t, s, s.webSocket("/"))
		})
	})
	t.Run("tcp", func(t *testing.T) {
		withService(t, Config{TCP: true}, nil, func(t *testing.T, s *service) {
			s.startWith(func(l net.Listener) { Accept(l, serve) })
			test(t, s, s.send("hello"))
		})
	})
}

func (s *service) openTunnels() int {
	s.settled()
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.tunnels)
}

func TestATunnelWhoseClientStopsReadingIsClosed(t *testing.T) {
	inBothTunnels(t, func(conn net.Conn) { flood(conn) }, func(t *testing.T, s *service, _ net.Conn) {
		must.One(t, s.openTunnels())
		time.Sleep(stall)
		must.Zero(t, s.openTunnels())
	})
}

func TestASilentTunnelIsClosedThoughTheServiceStaysAwake(t *testing.T) {
	inBothTunnels(t, func(conn net.Conn) { _, _ = io.Copy(io.Discard, conn) }, func(t *testing.T, s *service, conn net.Conn) {
		time.Sleep(abandoned - time.Second)
		must.One(t, s.openTunnels())
		must.False(t, s.settled().Busy)
		closedWithin(t, conn, time.Second)
		must.Zero(t, s.openTunnels())
	})
}
