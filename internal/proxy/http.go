package proxy

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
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
	ctx, cut := context.WithCancel(original.Context())
	defer cut()
	r := original.WithContext(ctx)
	r.Body = c
	if ignored, whole := p.ignores(r.URL.Path); ignored {
		p.handleIgnored(c, r, cut, whole && r.Method == http.MethodGet)
		return
	}
	s, err := p.admit(ctx, func() error { return holdBody(r) })
	if err != nil {
		answer(c, http.StatusServiceUnavailable, err)
		return
	}
	leave, spare := sync.OnceFunc(p.leave), context.AfterFunc(s.work, cut)
	defer leave()
	defer spare()
	var stream *tunnel
	defer func() {
		if stream != nil {
			_ = stream.Close() // ReverseProxy does not if it refuses an upgrade
		}
	}()
	err = forward(s, c, r, func(response *http.Response) {
		if stream = streamOf(r, response); stream != nil {
			if response.Body = p.follow(stream); !stream.subscription {
				spare() // the program closes it as it ends, or keeps it as it parks
			}
			leave()
		}
	})
	if err != nil && stream == nil {
		answer(c, http.StatusBadGateway, err)
	} else if err != nil {
		panic(http.ErrAbortHandler)
	}
}

// streamOf is nil for an answer that is sure to end.
func streamOf(r *http.Request, response *http.Response) *tunnel {
	conn, twoWay := response.Body.(io.ReadWriteCloser)
	switch upgraded := twoWay && response.StatusCode == http.StatusSwitchingProtocols; {
	case upgraded && strings.EqualFold(response.Header.Get("Upgrade"), "websocket"):
		return &tunnel{ReadWriteCloser: conn, in: new(frames), out: new(frames)}
	case upgraded:
		return &tunnel{ReadWriteCloser: conn}
	case r.Method == http.MethodGet && isEventStream(response):
		return &tunnel{ReadWriteCloser: oneWay{response.Body, io.Discard}, subscription: true}
	}
	return nil
}

type oneWay struct {
	io.ReadCloser
	io.Writer
}

func isEventStream(response *http.Response) bool {
	return strings.HasPrefix(response.Header.Get("Content-Type"), "text/event-stream")
}

// handleIgnored serves an ignored path. Nothing waits for it, so the service may fall asleep under it.
func (p *Proxy) handleIgnored(c *client, r *http.Request, cut func(), isPage bool) {
	s, trouble := p.peek()
	if s != nil {
		spare := context.AfterFunc(s.work, cut)
		defer func() { spare() }()
		err := forward(s, c, r, func(response *http.Response) {
			if streamOf(r, response) != nil || response.ContentLength < 0 && !isPage {
				spare()
				spare = context.AfterFunc(s.streams, cut)
			} else if isPage {
				p.pages.learn(r, response)
			}
		})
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
	} else if isPage {
		p.pages.repeat(c, r)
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
			if failure = fmt.Errorf("The service did not answer: %w", err); s.work.Err() != nil {
				failure = errCut
			}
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
