package proxy

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shoenig/test/must"
	"golang.org/x/net/websocket"
)

var echoMessages = websocket.Handler(func(ws *websocket.Conn) { _, _ = io.Copy(ws, ws) }).ServeHTTP

func (s *service) tryWebSocket(path string) (*websocket.Conn, error) {
	config, err := websocket.NewConfig("ws://service"+path, "http://service")
	must.NoError(s.t, err)
	return websocket.NewClient(config, s.dial())
}

func (s *service) webSocket(path string) *websocket.Conn {
	ws, err := s.tryWebSocket(path)
	must.NoError(s.t, err)
	return ws
}

// ping is answered with a pong, which the next read skips.
func ping(t *testing.T, ws *websocket.Conn) {
	codec := websocket.Codec{Marshal: func(any) ([]byte, byte, error) { return []byte("ping"), websocket.PingFrame, nil }}
	must.NoError(t, codec.Send(ws, nil))
}

func converse(t *testing.T, conn net.Conn, text string) {
	t.Helper()
	go func() { _, _ = io.WriteString(conn, text) }()
	back := make([]byte, len(text))
	_, err := io.ReadFull(conn, back)
	must.NoError(t, err)
	must.True(t, string(back) == text)
}

func TestAWebSocketWakesItAndTellsMessagesOfAnySizeFromPings(t *testing.T) {
	withService(t, Config{}, echoMessages, func(t *testing.T, s *service) {
		opened := make(chan *websocket.Conn)
		go func() { ws, _ := s.tryWebSocket("/"); opened <- ws }()
		must.True(t, s.wanted())
		s.start()
		ws := <-opened
		must.NotNil(t, ws)
		// Each side of each size at which a frame's header grows.
		for _, size := range []int{1, 125, 126, 65535, 65536} {
			converse(t, ws, strings.Repeat("\x89", size))
			used := time.Now()
			time.Sleep(time.Minute)
			ping(t, ws)
			must.Eq(t, used, s.settled().LastUse)
			time.Sleep(time.Minute)
		}
	})
}

func TestFramesAreFollowedHoweverTheyAreSplit(t *testing.T) {
	message := slices.Concat([]byte{0x82, 0xfe, 1, 0, 'm', 'a', 's', 'k'}, bytes.Repeat([]byte{0x89}, 256))
	stream := slices.Concat([]byte{0x89, 2, 0x81, 0x81}, message, []byte{0x8a, 0})
	for size := 1; size <= len(stream); size++ {
		var f frames
		at := 0
		for piece := range slices.Chunk(stream, size) {
			must.Eq(t, at+len(piece) > 4 && at < 4+len(message), f.haveData(piece), must.Sprintf("%d bytes at %d", size, at))
			at += len(piece)
		}
	}
}

func TestSleepWaitsForATunnelThatIsInUse(t *testing.T) {
	talk := func(conn net.Conn) {
		for range 10 {
			_, _ = io.WriteString(conn, ".")
			time.Sleep(longestPause / 2)
		}
		_, _ = io.Copy(io.Discard, conn)
	}
	inBothTunnels(t, talk, func(t *testing.T, s *service, conn net.Conn) {
		must.Eq(t, 9*longestPause/2+longestPause, s.sleep())
		must.Eq(t, "..........", closedWithin(t, conn, 0))
		must.Zero(t, s.openTunnels())
	})
}

func TestAnUpgradeToTheWrongProtocolLeavesNoTunnel(t *testing.T) {
	wrong := func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Connection", "Upgrade")
		w.Header().Set("Upgrade", "other")
		w.WriteHeader(http.StatusSwitchingProtocols)
	}
	withService(t, Config{}, wrong, func(t *testing.T, s *service) {
		s.start()
		_, err := s.tryWebSocket("/")
		must.Error(t, err)
		must.Zero(t, s.openTunnels())
	})
}

func TestInTCPModeTheFirstByteWakesItAndConnectingDoesNot(t *testing.T) {
	withService(t, Config{TCP: true}, nil, func(t *testing.T, s *service) {
		must.NoError(t, s.dial().Close())
		silent := s.dial()
		must.False(t, s.wanted())
		closedWithin(t, silent, after)

		for range 2 {
			conn := s.send("early")
			must.True(t, s.wanted())
			s.startWith(func(l net.Listener) { Accept(l, func(conn net.Conn) { _, _ = io.Copy(conn, conn) }) })
			s.sleep()
			must.Eq(t, "early", closedWithin(t, conn, 0))
		}
	})
}

func TestInTCPModeWaitsAreBoundedInNumberAndTime(t *testing.T) {
	withService(t, Config{TCP: true}, nil, func(t *testing.T, s *service) {
		first := s.send("x")
		for range MaxWaiting - 1 {
			s.send("x")
		}
		closedWithin(t, s.send("x"), 0)
		closedWithin(t, first, wakeTimeout)
		must.False(t, s.wanted())
	})
}

// This needs real sockets.
func TestInTCPModeAClientThatEndsItsSideStillGetsTheAnswer(t *testing.T) {
	listen := func() net.Listener {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		must.NoError(t, err)
		t.Cleanup(func() { _ = l.Close() })
		return l
	}
	port, loopback := listen(), listen()
	go Accept(loopback, func(conn net.Conn) {
		all, _ := io.ReadAll(conn)
		_, _ = conn.Write(bytes.ToUpper(all))
	})
	p := Serve(port, Config{TCP: true, After: after, WakeTimeout: wakeTimeout})
	conn, err := net.Dial("tcp", port.Addr().String())
	must.NoError(t, err)
	defer func() { _ = conn.Close() }()
	_, err = io.WriteString(conn, "all of it")
	must.NoError(t, err)
	must.NoError(t, conn.(*net.TCPConn).CloseWrite())
	<-p.Wake
	p.Started(t.Context(), func(context.Context) (net.Conn, error) { return net.Dial("tcp", loopback.Addr().String()) })
	must.Eq(t, "ALL OF IT", closedWithin(t, conn, time.Minute))
}
