package image

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"
)

// stallTimeout is how long a registry may send nothing. A caching proxy can be
// silent for a minute while it fetches a large layer.
const stallTimeout = 2 * time.Minute

func newTransport(stall time.Duration) *http.Transport {
	dialer := net.Dialer{Timeout: 15 * time.Second}
	return &http.Transport{
		Proxy: http.ProxyFromEnvironment,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dialer.DialContext(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return impatientConn{conn, stall}, nil
		},
		TLSHandshakeTimeout: 15 * time.Second,
		IdleConnTimeout:     stall / 4, // idle time counts towards the next read's deadline
		DisableCompression:  true,      // a digest covers a layer as it is stored
	}
}

type impatientConn struct {
	net.Conn
	stall time.Duration
}

func (c impatientConn) Read(p []byte) (int, error) {
	if err := c.SetReadDeadline(time.Now().Add(c.stall)); err != nil {
		return 0, err
	}
	return c.Conn.Read(p)
}

// guard carries every request of one pull, so its rule on plain HTTP also covers
// redirects, token servers and the library's own fallback for private addresses.
type guard struct {
	next     http.RoundTripper
	registry string
	insecure []string
}

func (g guard) allowsPlainHTTP(host string) bool {
	listed := slices.ContainsFunc(g.insecure, func(h string) bool { return strings.EqualFold(h, host) })
	// A registry elsewhere has no business sending root to the node's own services.
	return listed || isLoopback(host) && isLoopback(g.registry)
}

func isLoopback(host string) bool {
	hostname := (&url.URL{Host: host}).Hostname()
	ip, err := netip.ParseAddr(hostname)
	return hostname == "localhost" || err == nil && ip.IsLoopback()
}

func (g guard) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.URL.Scheme != "https" && !g.allowsPlainHTTP(req.URL.Host) {
		if req.Body != nil {
			_ = req.Body.Close()
		}
		return nil, plainHTTPError{req.URL.Host}
	}
	resp, err := g.next.RoundTrip(req)
	if _, plain := errors.AsType[tls.RecordHeaderError](err); plain {
		if g.allowsPlainHTTP(req.URL.Host) {
			return nil, err // the library tries plain HTTP next
		}
		return nil, plainHTTPError{req.URL.Host}
	}
	if err != nil {
		return nil, networkError{err}
	}
	resp.Body = marking{resp.Body, func(err error) error { return networkError{err} }}
	return resp, nil
}

type plainHTTPError struct{ host string }

func (e plainHTTPError) Error() string {
	return fmt.Sprintf("the pull would use plain HTTP with %.100q: serve it over HTTPS, or ask the node's operator to list it in images.insecure_registries", e.host)
}

// networkError marks a failure on the wire, as against one in the content or on the disk.
type networkError struct{ error }

func (e networkError) Unwrap() error { return e.error }
