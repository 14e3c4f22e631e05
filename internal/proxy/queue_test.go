package proxy

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shoenig/test/must"
)

func TestNoRequestIsLostDoubledOrCutOverManySleeps(t *testing.T) {
	slowEcho := func(w http.ResponseWriter, r *http.Request) {
		echo(w, r)
		dots(3, rand.N(300*time.Millisecond))(w, r)
	}
	inBothVersions(t, slowEcho, func(t *testing.T, s *service) {
		const clients, each = 8, 15
		var answered atomic.Int64
		var asking sync.WaitGroup
		for c := range clients {
			asking.Go(func() {
				for i := range each {
					// Whole seconds, so that some come in the very moment of a sleep or a wake.
					time.Sleep(time.Until(time.Now().Truncate(time.Second).Add(time.Second)))
					path, body := fmt.Sprintf("/%d/%d", c, i), strings.Repeat("x", []int{0, 10, 2 * heldBody}[i%3])
					if got := s.do(t.Context(), http.MethodPost, path, strings.NewReader(body)); got != ok(path+body+"...") {
						t.Errorf("%s got %d %.100q", path, got.Status, got.Body)
					}
					answered.Add(1)
				}
			})
		}
		sleeps := 0
		for ; answered.Load() < clients*each; sleeps++ {
			s.start()
			time.Sleep(time.Until(time.Now().Truncate(time.Second).Add(time.Second)))
			s.sleep()
		}
		asking.Wait()
		must.Greater(t, 5, sleeps)
		must.Len(t, clients*each, slices.DeleteFunc(s.paths(), func(path string) bool { return slices.Contains(s.IgnorePaths, path) }))
		must.False(t, s.settled().Busy)
	})
}

func TestARequestThatTheServiceDropsIsNotSentAgain(t *testing.T) {
	dropping := func(_ http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/drop" {
			panic(http.ErrAbortHandler)
		}
	}
	inBothVersions(t, dropping, func(t *testing.T, s *service) {
		s.start()
		must.Eq(t, ok(""), s.get("/"))
		dropped := s.get("/drop")
		must.Eq(t, http.StatusBadGateway, dropped.Status)
		must.StrContains(t, dropped.Body, "The service did not answer")
		must.Eq(t, []string{"/", "/drop"}, s.paths())
	})
}

func TestPastTheBoundARequestIsRefusedAtOnce(t *testing.T) {
	inBothVersions(t, echo, func(t *testing.T, s *service) {
		var waiting []<-chan reply
		for range MaxWaiting {
			waiting = append(waiting, s.ask(t.Context(), "/", "waited"))
		}
		began := time.Now()
		refused(t, s.get("/"), "256 requests are waiting")
		// This one's body is not waited for, and so not held.
		response, err := http.ReadResponse(bufio.NewReader(s.send("POST / HTTP/1.1\r\nHost: s\r\nContent-Length: 9\r\n\r\n")), nil)
		must.NoError(t, err)
		_, err = io.ReadAll(response.Body)
		must.NoError(t, err)
		must.NoError(t, response.Body.Close())
		must.Eq(t, "5", response.Header.Get("Retry-After"))
		must.Zero(t, time.Since(began))

		s.start()
		for _, answer := range waiting {
			must.Eq(t, ok("/waited"), <-answer)
		}
	})
}

// counted says how much of a body the client has got rid of.
type counted struct {
	io.Reader
	bytes atomic.Int64
}

func (c *counted) Read(b []byte) (int, error) {
	n, err := c.Reader.Read(b)
	c.bytes.Add(int64(n))
	return n, err
}

func TestAWaitingRequestLeavesALargeBodyWithItsClient(t *testing.T) {
	inBothVersions(t, echo, func(t *testing.T, s *service) {
		text := strings.Repeat("x", 32*heldBody)
		body, answer := &counted{Reader: strings.NewReader(text)}, make(chan reply)
		go func() { answer <- s.do(t.Context(), http.MethodPost, "/", body) }()
		time.Sleep(wakeTimeout / 2)
		must.Less(t, 2*heldBody, body.bytes.Load()) // with the client's own buffers
		s.start()
		must.True(t, <-answer == ok("/"+text))
	})
}

func TestHeadersAreBounded(t *testing.T) {
	withService(t, Config{}, echo, func(t *testing.T, s *service) {
		must.Eq(t, http.StatusRequestHeaderFieldsTooLarge, s.get("/"+strings.Repeat("x", maxHeaders+socketBuffer/2)).Status)
		must.False(t, s.wanted())
	})
}

func TestAClientThatHangsUpLeavesTheQueue(t *testing.T) {
	inBothVersions(t, echo, func(t *testing.T, s *service) {
		s.Asleep("")
		for _, body := range []string{"", strings.Repeat("x", heldBody)} {
			ctx, hangUp := context.WithCancel(t.Context())
			s.ask(ctx, "/", body)
			must.True(t, s.wanted())
			<-s.Wake
			hangUp()
			must.False(t, s.wanted())
			<-s.Wake
		}
		must.Eq(t, ok(""), s.get("/health"))
		s.start()
		must.SliceEmpty(t, s.paths())
		must.False(t, s.settled().Busy)
	})
}

func TestAWakeTimesOutWithItsReasonAndTheNextRequestTriesAgain(t *testing.T) {
	inBothVersions(t, echo, func(t *testing.T, s *service) {
		s.Asleep("")
		began := time.Now()
		refused(t, s.get("/"), "still waiting for its GPU share")
		must.Eq(t, wakeTimeout, time.Since(began))
		must.False(t, s.wanted())
		refused(t, s.get("/health"), "did not wake")
		time.Sleep(failureLasts)
		must.Eq(t, ok(""), s.get("/health"))

		again := s.ask(t.Context(), "/again", "")
		must.True(t, s.wanted())
		s.start()
		must.Eq(t, ok("/again"), <-again)
	})
}

func TestAFailedWakeIsToldToAllWhoWait(t *testing.T) {
	inBothVersions(t, echo, func(t *testing.T, s *service) {
		one, two := s.ask(t.Context(), "/", ""), s.ask(t.Context(), "/", "body")
		s.Asleep("It has exit code 3.")
		refused(t, <-one, "exit code 3")
		refused(t, <-two, "exit code 3")
		must.False(t, s.wanted())
	})
}

func TestAnEndedServiceKeepsNobodyWaiting(t *testing.T) {
	inBothVersions(t, echo, func(t *testing.T, s *service) {
		began, waiting := time.Now(), s.ask(t.Context(), "/", "")
		s.Close()
		refused(t, <-waiting, "has ended")
		synctest.Wait()
		refused(t, s.get("/"), "has ended") // on the connection that it kept
		must.Zero(t, time.Since(began))
	})
}

func TestAnEndlessStreamHoldsUpSleepOnlyForTheWakeTimeout(t *testing.T) {
	inBothVersions(t, dots(10, time.Minute), func(t *testing.T, s *service) {
		s.start()
		stream := s.ask(t.Context(), "/", "")
		must.Eq(t, wakeTimeout, s.sleep())
		must.Zero(t, (<-stream).Status, must.Sprint("a cut answer must not look whole"))
	})
}
