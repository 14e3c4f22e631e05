package proxy

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/shoenig/test/must"
)

// with GETs with these headers, given as name and value in turn.
func (s *service) with(path string, headers ...string) (string, http.Header) {
	request, _ := http.NewRequestWithContext(s.t.Context(), http.MethodGet, "http://service"+path, nil)
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	request.Host = request.Header.Get("Host")
	response, err := s.client.Do(request)
	must.NoError(s.t, err)
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	must.NoError(s.t, err)
	return string(body), response.Header
}

func (s *service) shows(want, path string, headers ...string) {
	s.t.Helper()
	body, _ := s.with(path, headers...)
	must.Eq(s.t, want, body, must.Sprint(path, headers))
}

func TestAsleepAPageIsAsTheLastRequestLeftIt(t *testing.T) {
	var models string
	program := func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/pull" {
			models += "+llama"
		}
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Set-Cookie", "session=1")
		_, _ = io.WriteString(w, models)
	}
	inBothVersions(t, program, func(t *testing.T, s *service) {
		models = "qwen"
		s.start()
		s.shows("qwen", "/tags", "Authorization", "Bearer a")
		s.get("/pull")
		s.sleep()
		time.Sleep(time.Minute)

		body, header := s.with("/tags", "Accept", "application/json", "User-Agent", "a client that has never asked", "X-Trace", "7")
		must.Eq(t, "qwen+llama", body)
		must.Eq(t, []string{"60", "application/json", ""}, []string{header.Get("Age"), header.Get("Content-Type"), header.Get("Set-Cookie")})
		s.shows("qwen+llama", "/tags", "Authorization", "Bearer a")
		must.Eq(t, ok(""), <-s.ask(t.Context(), "/tags", ""))
		must.False(t, s.wanted())
	})
}

func TestAPageGoesOnlyToWhoeverWouldHaveGotIt(t *testing.T) {
	revoked := ""
	program := func(w http.ResponseWriter, r *http.Request) {
		who := r.Header.Get("Authorization") + r.Header.Get("Cookie") + r.Header.Get("X-Team")
		if who == "" || who == revoked {
			w.WriteHeader(http.StatusUnauthorized)
		}
		_, _ = io.WriteString(w, who+r.URL.RawQuery+r.Header.Get("Accept"))
	}
	withService(t, Config{}, program, func(t *testing.T, s *service) {
		s.start()
		for _, header := range []string{"Authorization", "Cookie", "X-Team"} {
			s.shows("of "+header, "/tags", header, "of "+header)
		}
		s.shows("aq=1text/csv", "/tags?q=1", "Cookie", "a", "Accept", "text/csv")
		s.shows("old", "/tags", "Cookie", "old")
		revoked = "old"
		s.sleep()

		for _, header := range []string{"Authorization", "Cookie", "X-Team"} {
			s.shows("of "+header, "/tags", header, "of "+header)
			s.shows("", "/tags", header, "another's")
		}
		s.shows("", "/tags")
		s.shows("", "/tags", "Cookie", "old")
		s.shows("", "/tags", "Cookie", "of Cookie", "X-Api-Key", "further")
		s.shows("aq=1text/csv", "/tags?q=1", "Cookie", "a", "Accept", "text/csv")
		s.shows("", "/tags?q=2", "Cookie", "a", "Accept", "text/csv")
		s.shows("", "/tags?q=1", "Cookie", "a", "Accept", "text/html")
	})
}

func TestAPageIsOfItsHostAndGoesWithItsSession(t *testing.T) {
	loggedIn := true
	program := func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Cookie") != "" && !loggedIn {
			w.WriteHeader(http.StatusMultipleChoices)
		}
		_, _ = io.WriteString(w, r.Host+r.Header.Get("X-Forwarded-Host"))
	}
	withService(t, Config{}, program, func(t *testing.T, s *service) {
		s.start()
		s.shows("service", "/tags", "Cookie", "a")
		loggedIn = false
		for range 2 {
			s.shows("team-a.lan", "/tags", "Host", "team-a.lan")
			s.shows("team-b.lan", "/tags", "Host", "team-b.lan")
			s.shows("servicec", "/tags", "X-Forwarded-Host", "c")
			s.shows("serviced", "/tags", "X-Forwarded-Host", "d")
			s.sleep()
		}
		s.shows("", "/tags", "Cookie", "a")
	})
}

func TestMetricsLargePagesAndPrefixesAreNotRepeated(t *testing.T) {
	for name, c := range map[string]struct {
		path, kind, body string
		repeated         bool
	}{
		"the largest page":     {"/tags", "text/plain", strings.Repeat("x", largestPage), true},
		"a larger one":         {"/tags", "text/plain", strings.Repeat("x", largestPage+1), false},
		"metrics, by path":     {"/metrics", "application/json", "{}", false},
		"metrics, by type":     {"/tags", "text/plain; version=0.0.4", "up 1\n", false},
		"metrics, by contents": {"/tags", "text/plain", "# HELP up Up.\nup 1\n", false},
		"a prefix":             {"/heartbeat/x", "text/plain", "alive", false},
		"an event stream":      {"/tags", "text/event-stream", "data: 1\n\n", false},
	} {
		t.Run(name, func(t *testing.T) {
			program := func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Content-Type", c.kind)
				_, _ = io.WriteString(w, c.body)
			}
			withService(t, Config{}, program, func(t *testing.T, s *service) {
				s.start()
				must.True(t, s.get(c.path) == ok(c.body))
				s.sleep()
				must.True(t, s.get(c.path) == ok(map[bool]string{true: c.body}[c.repeated]))
				must.False(t, s.wanted())
			})
		})
	}
}

func TestManyKindsOfRequestKeepFewPages(t *testing.T) {
	withService(t, Config{}, echo, func(t *testing.T, s *service) {
		s.start()
		for i := range 100 {
			s.get(fmt.Sprint("/tags?", i))
		}
		s.sleep()
		must.Len(t, pagesPerPath, s.pages.byPath["/tags"])
		s.shows("/tags", "/tags")
	})
}
