package proxy

import (
	"context"
	"io"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shoenig/test/must"
)

// events streams one at each pause, until the request is cut. Only /events and the heartbeat do so.
func events(pause time.Duration, open *atomic.Int32) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/events" && r.URL.Path != "/heartbeat/abc" {
			echo(w, r)
			return
		}
		open.Add(1)
		defer open.Add(-1)
		for w.Header().Set("Content-Type", "text/event-stream"); r.Context().Err() == nil; {
			_, _ = io.WriteString(w, "data: 1\n\n")
			w.(http.Flusher).Flush()
			select {
			case <-time.After(pause):
			case <-r.Context().Done():
			}
		}
	}
}

func (s *service) subscribe(path string) {
	go s.get(path)
	synctest.Wait()
}

func TestAPatientDrainCutsNothingAndCanBeUndone(t *testing.T) {
	inBothVersions(t, dots(4, wakeTimeout), func(t *testing.T, s *service) {
		s.start()
		long := s.ask(t.Context(), "/long", "")
		asked, stay := context.WithTimeout(s.attempt, 2*wakeTimeout)
		defer stay()
		held := make(chan reply, 1)
		time.AfterFunc(2*wakeTimeout-time.Second, func() { held <- s.get("/held") })
		s.Drain(asked, new(atomic.Bool), false)
		must.Error(t, asked.Err())
		must.True(t, s.wanted())

		s.Reopen()
		must.False(t, s.wanted())
		must.Eq(t, ok("...."), <-long)
		must.Eq(t, ok("...."), <-held)
		must.Eq(t, 0, s.settled().Wakes)
	})
}

func TestAnEventStreamKeepsItAwakeButHoldsUpNoNeighbourForLong(t *testing.T) {
	for pause, holds := range map[time.Duration]time.Duration{time.Hour: longestPause, time.Second: wakeTimeout / 2} {
		var open atomic.Int32
		withService(t, Config{}, events(pause, &open), func(t *testing.T, s *service) {
			s.start()
			s.subscribe("/events")
			must.True(t, s.settled().Busy)
			must.False(t, s.settled().Answering)
			began := time.Now()
			s.Drain(s.attempt, mayCut(), false)
			must.Between(t, holds, time.Since(began), holds+time.Second)
			s.Shut(false)
			must.False(t, s.settled().Busy)
			must.Zero(t, open.Load())
		})
	}
}

func TestAnOldEventStreamIsCutAtOnceButOnlyForSomeone(t *testing.T) {
	withService(t, Config{}, events(time.Second, new(atomic.Int32)), func(t *testing.T, s *service) {
		s.start()
		s.subscribe("/events")
		time.Sleep(wakeTimeout)
		began, may := time.Now(), new(atomic.Bool)
		time.AfterFunc(time.Second, func() { may.Store(true) })
		s.Drain(s.attempt, may, false)
		must.Between(t, time.Second, time.Since(began), 2*time.Second)
	})
}

func TestTheWantedTimeIsThatOfARequestWhichIsStillThere(t *testing.T) {
	withService(t, Config{}, echo, func(t *testing.T, s *service) {
		first := time.Now()
		s.ask(t.Context(), "/", "")
		time.Sleep(time.Minute)
		there, hangUp := context.WithCancel(t.Context())
		s.ask(there, "/", "")
		must.Eq(t, time.Now(), s.settled().Wanted)
		hangUp()
		must.Eq(t, first, s.settled().Wanted)
	})
}

func TestAStreamOnAnIgnoredPrefixEndsBeforeTheSignalButOutlastsParking(t *testing.T) {
	for parks, left := range map[bool]int32{false: 0, true: 1} {
		var open atomic.Int32
		withService(t, Config{}, events(time.Second, &open), func(t *testing.T, s *service) {
			s.start()
			s.subscribe("/heartbeat/abc")
			must.One(t, open.Load())
			must.False(t, s.settled().Busy)
			s.Drain(s.attempt, mayCut(), false)
			s.Shut(parks)
			synctest.Wait()
			must.Eq(t, left, open.Load())

			s.Started(s.attempt, s.dialProgram)
			s.Shut(false)
			synctest.Wait()
			must.Zero(t, open.Load())
		})
	}
}

func TestAMessageWakesAServiceThatParkedWithItsWebSocketOpen(t *testing.T) {
	withService(t, Config{}, echoMessages, func(t *testing.T, s *service) {
		s.start()
		tab := s.webSocket("/ws")
		s.Drain(s.attempt, mayCut(), false)
		s.Shut(true)
		s.Asleep("")
		ping(t, tab)
		must.False(t, s.wanted())

		time.AfterFunc(time.Second, func() {
			if s.wanted() {
				s.Started(s.attempt, s.dialProgram)
			}
		})
		converse(t, tab, "are you there?")
		must.Eq(t, time.Second, s.settled().LastWake)
	})
}

func TestRequestsWakesAndSleepAreCounted(t *testing.T) {
	withService(t, Config{}, echo, func(t *testing.T, s *service) {
		s.start()
		for _, loads := range []time.Duration{3 * time.Second, time.Second} {
			s.sleep()
			s.get("/health")
			time.Sleep(time.Hour)
			first := s.ask(t.Context(), "/", "")
			time.Sleep(loads)
			second := s.ask(t.Context(), "/", "")
			s.start()
			must.Eq(t, <-first, <-second)
		}
		use := s.settled()
		must.Eq(t, []int{4, 2}, []int{use.Requests, use.Wakes})
		must.Eq(t, []time.Duration{time.Second, 4 * time.Second, 2*time.Hour + 4*time.Second}, []time.Duration{use.LastWake, use.Waking, use.Asleep})
	})
}

func TestATimedOutRequestIsToldWhyTheServiceIsNotReady(t *testing.T) {
	withService(t, Config{ReadyPath: "/helth"}, http.NotFound, func(t *testing.T, s *service) {
		s.start()
		refused(t, s.get("/"), `sleep.ready_path "/helth" answers 404`)
		// An exec is how its owner finds out more.
		leave, err := s.Use(t.Context())
		must.NoError(t, err)
		must.True(t, s.settled().Answering)
		leave()
	})
}
