package proxy

import (
	"bytes"
	"context"
	"io"
	"maps"
	"mime"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// This file remembers what the program answered on its ignored paths, and repeats that while it sleeps.

const (
	largestPage, pagesPerPath = 1 << 20, 8
	// refreshWithin is how long a sleep waits for the pages.
	refreshWithin = 500 * time.Millisecond
)

var (
	// incidental headers do not change an answer. Any other might be a credential.
	incidental = regexp.MustCompile(`^(User-Agent|Connection|Keep-Alive|Cache-Control|Pragma|Priority|Referer|Content-(Type|Length)|If-.*|Sec-.*|` +
		`Via|Forwarded|X-Forwarded-(For|Port|Proto|Server)|X-Real-Ip|X-Request-Id|Trace(parent|state)|X-Stainless-.*)$`)
	credential = regexp.MustCompile(`(?i)auth|key|token|cookie|secret|session|user|email`)
	// A scraper would store old figures as new ones.
	metricsPath, metricsType = regexp.MustCompile(`(?i)/metrics(/|$)`), regexp.MustCompile(`openmetrics|io\.prometheus|^text/plain;.*version=`)
)

// page is a 200, and the GET that it answered.
type page struct {
	request *http.Request
	header  http.Header
	body    []byte
	at      time.Time
}

type pages struct {
	mu     sync.Mutex
	byPath map[string][]*page
}

// ignores reports whether a path is among sleep.ignore_paths, and whether it is there whole.
func (c Config) ignores(path string) (ignored, whole bool) {
	if slices.Contains(c.IgnorePaths, path) {
		return true, true
	}
	return slices.ContainsFunc(c.IgnorePrefixes, func(prefix string) bool { return strings.HasPrefix(path, prefix) }), false
}

// essence is the part of a request that may decide its answer.
func essence(r *http.Request) *http.Request {
	target, header := *r.URL, r.Header.Clone()
	target.Scheme, target.Host = "http", "127.0.0.1"
	maps.DeleteFunc(header, func(name string, _ []string) bool { return incidental.MatchString(name) })
	if r.Host != "" {
		header.Set("Host", r.Host) // only gpushare's own request has none
	}
	return &http.Request{Method: http.MethodGet, URL: &target, Host: r.Host, Header: header}
}

// suits reports whether the request shows all that the page's own did, and no further credential.
func (g *page) suits(r *http.Request) bool {
	for name, values := range g.request.Header {
		if !slices.Equal(values, r.Header[name]) {
			return false
		}
	}
	for name := range r.Header {
		if g.request.Header[name] == nil && credential.MatchString(name) {
			return false
		}
	}
	kind, _, _ := mime.ParseMediaType(g.header.Get("Content-Type"))
	accept := r.Header.Get("Accept")
	return r.URL.RawQuery == g.request.URL.RawQuery &&
		(accept == g.request.Header.Get("Accept") || strings.Contains(accept, "*/*") || kind != "" && strings.Contains(accept, kind))
}

// repeat answers with the page that suits the request best, if any does.
func (all *pages) repeat(w http.ResponseWriter, r *http.Request) {
	var best *page
	r = essence(r)
	all.mu.Lock()
	for _, g := range all.byPath[r.URL.Path] {
		if g.suits(r) && (best == nil || len(g.request.Header) >= len(best.request.Header)) {
			best = g
		}
	}
	all.mu.Unlock()
	if best != nil {
		maps.Copy(w.Header(), best.header.Clone())
		w.Header().Set("Age", strconv.Itoa(int(time.Since(best.at).Seconds())))
		w.Header().Set("Content-Length", strconv.Itoa(len(best.body)))
		_, _ = w.Write(best.body)
	}
}

// learn has the answer to a GET remembered once it has been read, and reports whether it may be.
func (all *pages) learn(r *http.Request, response *http.Response) bool {
	g := &page{request: essence(r), header: response.Header.Clone(), at: time.Now()}
	if code := response.StatusCode; code >= 300 && code < 500 && code != http.StatusNotModified {
		all.put(g, false) // its credentials may have been revoked
	}
	if response.StatusCode != http.StatusOK || isEventStream(response) || metricsPath.MatchString(r.URL.Path) || metricsType.MatchString(g.header.Get("Content-Type")) {
		return false
	}
	for _, name := range []string{"Set-Cookie", "Connection", "Keep-Alive"} {
		delete(g.header, name)
	}
	response.Body = &learner{response.Body, all, g}
	return true
}

// put replaces the page for the same request, or only removes it.
func (all *pages) put(g *page, keep bool) {
	all.mu.Lock()
	defer all.mu.Unlock()
	path := g.request.URL.Path
	list := slices.DeleteFunc(all.byPath[path], func(old *page) bool {
		return old.request.URL.RawQuery == g.request.URL.RawQuery && maps.EqualFunc(old.request.Header, g.request.Header, slices.Equal)
	})
	if keep {
		list = append(list, g)
	}
	// The page for a bare request stays, as it suits the most clients.
	if len(list) > pagesPerPath {
		oldest := slices.IndexFunc(list, func(old *page) bool { return !old.isBare() })
		list = slices.Delete(list, oldest, oldest+1)
	}
	all.byPath[path] = list
}

func (g *page) isBare() bool { return len(g.request.Header) == 0 && g.request.URL.RawQuery == "" }

// refresh asks each path with a bare request, and each page's own again, since the last request may have changed any of them.
func (all *pages) refresh(s *server, paths []string) {
	ctx, cancel := context.WithTimeout(s.work, refreshWithin)
	defer cancel()
	var asking sync.WaitGroup
	defer asking.Wait()
	ask := func(r *http.Request) {
		asking.Go(func() {
			if response, err := s.RoundTrip(r.WithContext(ctx)); err == nil {
				defer func() { _ = response.Body.Close() }()
				if all.learn(r, response) {
					_, _ = io.CopyN(io.Discard, response.Body, largestPage+1)
				}
			}
		})
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, path := range paths {
		if !metricsPath.MatchString(path) {
			ask(bareGET(path))
		}
		for _, g := range all.byPath[path] {
			if !g.isBare() {
				ask(g.request)
			}
		}
	}
}

// learner is the body of an answer that becomes a page.
type learner struct {
	io.ReadCloser
	pages *pages
	// page is nil once it is too large.
	page *page
}

func (l *learner) Read(b []byte) (int, error) {
	n, err := l.ReadCloser.Read(b)
	if g := l.page; g != nil {
		g.body = append(g.body, b[:n]...)
		if fits := len(g.body) <= largestPage; !fits || err == io.EOF {
			l.page = nil
			l.pages.put(g, fits && !bytes.HasPrefix(g.body, []byte("# HELP ")) && !bytes.HasPrefix(g.body, []byte("# TYPE ")))
		}
	}
	return n, err
}
