package proxy

// Each test here is a way in which another scale-to-zero proxy has gone wrong.

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/shoenig/test/must"
)

func TestMetricsScrapesNeitherWakeItNorKeepItAwake(t *testing.T) {
	inBothVersions(t, echo, func(t *testing.T, s *service) {
		s.start()
		untouched := s.settled()
		must.Eq(t, ok("/metrics"), s.get("/metrics?format=text"))
		must.Eq(t, untouched, s.settled())

		s.sleep()
		untouched = s.settled()
		must.Eq(t, ok(""), s.get("/metrics"))
		must.Eq(t, untouched, s.settled())
	})
}

func TestHealthChecksPassFromTheFirstReadinessOnAndWakeNothing(t *testing.T) {
	slow := func(w http.ResponseWriter, r *http.Request) { time.Sleep(time.Second); echo(w, r) }
	inBothVersions(t, slow, func(t *testing.T, s *service) {
		refused(t, s.get("/health"), "not started yet")
		s.start()
		must.Eq(t, ok("/health"), s.get("/health"))

		overtaken := s.ask(t.Context(), "/health", "")
		must.Zero(t, s.sleep())
		must.Eq(t, ok(""), <-overtaken)
		must.Eq(t, ok("/health"), s.get("/health"))
		must.False(t, s.wanted())

		s.ask(t.Context(), "/health/deep", "")
		must.True(t, s.wanted())
		must.Eq(t, ok("/health"), s.get("/health"))
	})
}

func TestAnIdleKeepAliveConnectionDoesNotBlockSleepAndOutlivesIt(t *testing.T) {
	withService(t, Config{}, echo, func(t *testing.T, s *service) {
		s.start()
		conn := s.send("GET /before HTTP/1.1\r\nHost: s\r\n\r\n")
		must.False(t, s.settled().Busy)
		must.Zero(t, s.sleep())

		_, err := io.WriteString(conn, "GET /after HTTP/1.1\r\nHost: s\r\n\r\n")
		must.NoError(t, err)
		must.True(t, s.wanted())
		s.start()
		answers := closedWithin(t, conn, 2*stall) // as a dead peer's would be
		must.StrContains(t, answers, "/before")
		must.StrContains(t, answers, "/after")
	})
}

func TestAStreamIsUseUntilItsEndAndNotJustAtItsStart(t *testing.T) {
	inBothVersions(t, dots(3, after), func(t *testing.T, s *service) {
		s.start()
		stream := s.ask(t.Context(), "/", "")
		time.Sleep(2*after + after/2)
		must.True(t, s.settled().Busy)
		must.Eq(t, ok("..."), <-stream)
		must.False(t, s.settled().Busy)
		must.Eq(t, time.Now(), s.settled().LastUse)
	})
}

func TestAnOpenTabThatOnlyPingsDoesNotHoldIt(t *testing.T) {
	withService(t, Config{}, echoMessages, func(t *testing.T, s *service) {
		s.start()
		tab, opened := s.webSocket("/ws"), time.Now()
		for range 6 {
			ping(t, tab)
			time.Sleep(abandoned / 2)
		}
		must.False(t, s.settled().Busy)
		must.Eq(t, opened, s.settled().LastUse)

		converse(t, tab, "still there")
		must.True(t, s.settled().Busy)
		must.Eq(t, time.Now(), s.settled().LastUse)
	})
}

func TestAnOpenTabThatReconnectsToAnIgnoredPathDoesNotWakeIt(t *testing.T) {
	withService(t, Config{}, echoMessages, func(t *testing.T, s *service) {
		s.start()
		tab := s.webSocket("/metrics")
		converse(t, tab, "status?")
		must.Zero(t, s.sleep())
		closedWithin(t, tab, 0)
		_, err := s.tryWebSocket("/metrics")
		must.Error(t, err)
		must.False(t, s.wanted())
	})
}

func TestSleepFinishesRequestsInFlightAndHoldsNewOnes(t *testing.T) {
	inBothVersions(t, dots(10, time.Second), func(t *testing.T, s *service) {
		s.start()
		first, second := s.ask(t.Context(), "/first", ""), make(chan reply)
		time.AfterFunc(time.Second, func() { second <- s.get("/second") })
		must.Between(t, 10*time.Second, s.sleep(), 11*time.Second)
		must.Eq(t, ok(".........."), <-first)
		must.SliceNotContains(t, s.paths(), "/second")

		must.True(t, s.wanted())
		s.start()
		must.Eq(t, ok(".........."), <-second)
	})
}

func TestTheFirstRequestWaitsUntilStartedIsReady(t *testing.T) {
	var loaded time.Time
	loading := func(w http.ResponseWriter, r *http.Request) {
		if time.Now().Before(loaded) {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		echo(w, r)
	}
	withService(t, Config{ReadyPath: "/health"}, loading, func(t *testing.T, s *service) {
		loaded = time.Now().Add(10 * time.Second)
		first := s.ask(t.Context(), "/first", "")
		s.start()
		must.Eq(t, ok("/first"), <-first)
		must.Between(t, 0, time.Since(loaded), 100*time.Millisecond)
	})
}

func TestALoadThatOutlastsTheTimeoutDoesNotStickAsAFailure(t *testing.T) {
	var loaded time.Time
	loading := func(w http.ResponseWriter, r *http.Request) { time.Sleep(time.Until(loaded)); echo(w, r) }
	withService(t, Config{ReadyPath: "/health"}, loading, func(t *testing.T, s *service) {
		loaded = time.Now().Add(wakeTimeout + time.Second)
		s.start()
		refused(t, s.get("/first"), "did not wake within 5m0s: it has started, but is not ready")
		refused(t, s.get("/health"), "did not wake")
		must.Eq(t, ok("/again"), s.get("/again"))
		must.Eq(t, ok("/health"), s.get("/health"))
		must.SliceNotContains(t, s.paths(), "/first")
	})
}

func TestAServiceStartedWithoutARequestIsIdleFromItsReadiness(t *testing.T) {
	withService(t, Config{ReadyPath: "/ready"}, echo, func(t *testing.T, s *service) {
		s.start()
		must.Eq(t, State{Ready: time.Now()}, s.settled())
	})
}

func TestAStreamedReplyIsNotBuffered(t *testing.T) {
	for name, length := range map[string][]string{"of unknown length": nil, "of known length": {"3"}} {
		stream := func(w http.ResponseWriter, r *http.Request) {
			w.Header()["Content-Length"] = length
			dots(3, time.Second)(w, r)
		}
		t.Run(name, func(t *testing.T) {
			inBothVersions(t, stream, func(t *testing.T, s *service) {
				s.start()
				began := time.Now()
				response, err := s.client.Post("http://service/", "", strings.NewReader("prompt"))
				must.NoError(t, err)
				defer func() { _ = response.Body.Close() }()
				for sent := range 3 {
					_, err := io.ReadFull(response.Body, make([]byte, 1))
					must.NoError(t, err)
					must.Eq(t, time.Duration(sent)*time.Second, time.Since(began))
				}
			})
		})
	}
}

func TestAServiceThatWasNeverReadyDoesNotPassItsChecksByFallingAsleep(t *testing.T) {
	withService(t, Config{ReadyPath: "/health"}, http.NotFound, func(t *testing.T, s *service) {
		s.start()
		s.sleep()
		refused(t, s.get("/health"), "not started yet")
	})
}
