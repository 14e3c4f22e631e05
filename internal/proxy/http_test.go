package proxy

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/shoenig/test/must"
)

func TestARequestAndItsAnswerPassUnchanged(t *testing.T) {
	describe := func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.Header()["Content-Type"] = nil
		w.Header().Set("Trailer", "Grpc-Status")
		_, _ = fmt.Fprintln(w, r.Proto, r.Host, r.RequestURI, r.Header.Get("X-Forwarded-Proto"), r.Header.Get("X-Forwarded-For"))
		w.Header().Set("Grpc-Status", "0")
	}
	inBothVersions(t, describe, func(t *testing.T, s *service) {
		s.start()
		request, err := http.NewRequest(http.MethodPost, "http://service//a%2Fb/../c?x=1;y", strings.NewReader("body"))
		must.NoError(t, err)
		request.Header = http.Header{"X-Forwarded-Proto": {"https"}, "X-Forwarded-For": {"client"}, "Expect": {"100-continue"}}
		response, err := s.client.Do(request)
		must.NoError(t, err)
		defer func() { _ = response.Body.Close() }()
		seen, err := io.ReadAll(response.Body)
		must.NoError(t, err)
		must.StrHasPrefix(t, response.Proto+" service //a%2Fb/../c?x=1;y https client,", string(seen))
		must.MapNotContainsKey(t, response.Header, "Content-Type")
		must.Eq(t, "0", response.Trailer.Get("Grpc-Status"))
	})
}

func TestAnUnreadBodyIsNeverTakenForTheNextRequest(t *testing.T) {
	const check = "GET /health HTTP/1.1\r\nHost: s\r\n\r\n"
	// A small body is skipped, and after a large one the connection is closed.
	for copies, wantAnswers := range map[int]int{2: 2, 20000: 1} {
		withService(t, Config{}, echo, func(t *testing.T, s *service) {
			s.Asleep("")
			conn, body := s.dial(), strings.Repeat(check, copies)
			go func() {
				_, _ = fmt.Fprintf(conn, "POST /health HTTP/1.1\r\nHost: s\r\nContent-Length: %d\r\n\r\n%s%s", len(body), body, check)
			}()
			must.Eq(t, wantAnswers, strings.Count(closedWithin(t, conn, 2*stall), "200 OK"))
		})
	}
}
