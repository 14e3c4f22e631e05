package proxy

import (
	"bytes"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// A waiting request holds its headers and a small body. A larger one stays with the client.
const maxHeaders, heldBody = 32 << 10, 64 << 10

var quiet = log.New(io.Discard, "", 0)

func (p *Proxy) serveHTTP() {
	server := &http.Server{
		Handler: http.HandlerFunc(p.handle), Protocols: new(http.Protocols), ErrorLog: quiet,
		ReadHeaderTimeout: stall, IdleTimeout: 2 * stall, MaxHeaderBytes: maxHeaders,
		// The defaults would let each connection send megabytes to a request that waits.
		HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: heldBody, MaxReadFrameSize: 16 << 10},
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	_ = server.Serve(p.listener) // until Close
}

func (p *Proxy) handle(w http.ResponseWriter, original *http.Request) {
	c := p.newClient(w, original)
	defer c.end()
	// net/http looks at the original's body to see whether the connection can be used again.
	r := original.WithContext(original.Context())
	r.Body = c
	if slices.Contains(p.IgnorePaths, r.URL.Path) {
		p.handleCheck(c, r)
		return
	}
	s, err := p.admit(r.Context(), func() error { return holdBody(r) })
	if err != nil {
		answer(c, http.StatusServiceUnavailable, err)
		return
	}
	leave := sync.OnceFunc(p.leave)
	defer leave()
	var upgraded *tunnel
	defer func() {
		if upgraded != nil {
			_ = upgraded.Close() // ReverseProxy does not if it refuses the upgrade
		}
	}()
	err = forward(s, c, r, func(response *http.Response) {
		if conn, is := response.Body.(io.ReadWriteCloser); is && response.StatusCode == http.StatusSwitchingProtocols {
			upgraded = p.newTunnel(conn, strings.EqualFold(response.Header.Get("Upgrade"), "websocket"))
			response.Body = upgraded
			leave()
		}
	})
	if err != nil && upgraded == nil {
		answer(c, http.StatusBadGateway, err)
	} else if err != nil {
		panic(http.ErrAbortHandler)
	}
}

// handleCheck serves an ignored path. Nothing waits for it, so the service may fall asleep under it.
func (p *Proxy) handleCheck(c *client, r *http.Request) {
	s, trouble := p.peek()
	if s != nil {
		err := forward(s, c, r, func(*http.Response) {})
		if err == nil {
			return
		}
		if s, trouble = p.peek(); s != nil {
			answer(c, http.StatusBadGateway, err)
			return
		}
	}
	if trouble != nil {
		answer(c, http.StatusServiceUnavailable, trouble)
	}
}

// holdBody reads a small body, since in HTTP/1 a hang-up is noticed only after that.
func holdBody(r *http.Request) error {
	if r.ProtoMajor == 2 || r.ContentLength <= 0 || r.ContentLength > heldBody {
		return nil
	}
	body := make([]byte, r.ContentLength)
	_, err := io.ReadFull(r.Body, body)
	r.Body = io.NopCloser(bytes.NewReader(body))
	r.Header.Del("Expect") // the read has answered it
	return err
}

// answer has a length, so that the client has all of it even while its own body is still awaited.
func answer(c *client, status int, reason error) {
	text := reason.Error() + "\n"
	if status == http.StatusServiceUnavailable {
		c.Header().Set("Retry-After", "5")
	}
	c.Header().Set("Content-Type", "text/plain; charset=utf-8")
	c.Header().Set("Content-Length", strconv.Itoa(len(text)))
	c.WriteHeader(status)
	_, _ = io.WriteString(c, text)
}

// forward returns an error only if no answer has begun.
func forward(s *server, c *client, r *http.Request, answered func(*http.Response)) (failure error) {
	(&httputil.ReverseProxy{
		Transport: s, Rewrite: rewrite, ErrorLog: quiet, BufferPool: &buffers,
		ModifyResponse: func(response *http.Response) error {
			c.Header()["Content-Type"] = nil // or one would be guessed for an answer that has none
			answered(response)
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) {
			failure = fmt.Errorf("The service did not answer: %w", err)
		},
	}).ServeHTTP(c, r)
	return failure
}

// rewrite lets the service see what it would without us, and who the client is.
func rewrite(r *httputil.ProxyRequest) {
	r.Out.URL.Scheme, r.Out.URL.Host, r.Out.URL.RawQuery = "http", "127.0.0.1", r.In.URL.RawQuery
	for _, name := range []string{"Forwarded", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values := r.In.Header[name]; values != nil {
			r.Out.Header[name] = values
		}
	}
	from, _, _ := net.SplitHostPort(r.In.RemoteAddr)
	r.Out.Header.Set("X-Forwarded-For", strings.Join(append(r.In.Header.Values("X-Forwarded-For"), from), ", "))
}

type bufferPool struct{ sync.Pool }

const bufferSize = 256 << 10

var buffers = bufferPool{sync.Pool{New: func() any { return new([bufferSize]byte) }}}

func (p *bufferPool) Get() []byte  { return p.Pool.Get().(*[bufferSize]byte)[:] }
func (p *bufferPool) Put(b []byte) { p.Pool.Put((*[bufferSize]byte)(b)) }
