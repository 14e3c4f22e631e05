package limiter

import (
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
	"unsafe"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/size"
)

var testTerms = Terms{Cards: []string{"GPU-11111111-1111-1111-1111-111111111111"}, Share: 1000, Limit: 1000, Total: 1000}

func run(t *testing.T, args ...string) string {
	t.Helper()
	out, err := exec.Command(args[0], args[1:]...).CombinedOutput()
	must.NoError(t, err, must.Sprint(args, "\n", string(out)))
	return string(out)
}

func open(t *testing.T, terms Terms) (_ *Limiter, dir string) {
	t.Helper()
	dir = t.TempDir()
	l, err := Open(dir, terms)
	must.NoError(t, err)
	return l, dir
}

func TestCountingUnderSanitizers(t *testing.T) {
	for _, sanitizer := range []string{"address,undefined", "thread"} {
		program := filepath.Join(t.TempDir(), "counting")
		run(t, "cc", "-g", "-O1", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", "-fsanitize="+sanitizer, "-fno-sanitize-recover=all", `-DREAL_PLACEHOLDER=""`, `-DSHARED_PLACEHOLDER="."`,
			"-o", program, "testdata/counting.c", "c/front.c", "c/tally.c", "c/table.c", "-ldl", "-pthread")
		for name, least := range map[string]int{"compete": 600, "cooperate": 32, "raw_clone": 1000, "scribble": 0, "table": 0} {
			t.Run(sanitizer+"/"+name, func(t *testing.T) {
				l, dir := open(t, testTerms)
				defer l.Close()
				// Older sanitizers cannot cope with all of a newer kernel's address randomisation.
				most, err := strconv.Atoi(strings.TrimSpace(strings.TrimPrefix(run(t, "setarch", "-R", program, dir, name), "most ")))
				must.NoError(t, err)
				// The clone's 100 MiB are never taken off the test's card.
				must.Between(t, least, most, 1000+100*strings.Count(name, "clone"))
			})
		}
	}
}

func TestGarbageInTheTallyStaysWithinBounds(t *testing.T) {
	random := rand.NewChaCha8([32]byte{})
	terms := testTerms
	terms.Limit = 4000
	for round := range 40 {
		l, dir := open(t, terms)
		garbage := make([]byte, rand.New(random).IntN(1<<20))
		_, _ = random.Read(garbage)
		for i := 0; round%2 == 0 && i+8 < len(garbage); i += 8 {
			_, _ = binary.Encode(garbage[i:], binary.LittleEndian, time.Now().UnixNano()) // passes for a time, a ticket and a size
		}
		must.NoError(t, os.WriteFile(filepath.Join(dir, TallyName), garbage, 0))
		l.setLoan(0, 500)
		l.Observe(Reading{At: time.Now(), Processes: map[int]size.MiB{1: 100}, Offer: 9000, Settled: true})
		must.Between(t, 0, l.cards[0].loan, 500)
		for _, r := range l.Close().Refusals {
			must.Between(t, 0, r.Held, terms.Limit)
			must.GreaterEq(t, 0, r.Asked)
			must.False(t, r.At.Before(l.opened) || r.At.After(time.Now()))
		}
	}
}

func TestLoansFollowTheDriver(t *testing.T) {
	terms := testTerms
	terms.Limit = 4000
	l, _ := open(t, terms)
	defer l.Close()
	heard := make(chan Loan, 10)
	attend := func(room size.MiB) (leave func()) {
		ours, theirs := net.Pipe()
		ctx, cancel := context.WithCancel(t.Context())
		var served sync.WaitGroup
		served.Go(func() { l.Serve(theirs) })
		go Attend(ctx, ours, Driver{AtWork: func(bool) {}, Lend: func(loan Loan) size.MiB {
			if heard <- loan; loan.Least > room {
				return 0
			}
			return min(loan.Most, room)
		}})
		return func() { cancel(); served.Wait() }
	}

	leave := attend(1010)
	must.Eq(t, Loan{}, <-heard)
	must.True(t, l.borrow(0, 100))
	must.Eq(t, Loan{Least: 100, Most: 128}, <-heard)
	must.True(t, l.borrow(0, 128), must.Sprint("the step covers it"))
	must.True(t, l.borrow(0, 1001))
	must.Eq(t, Loan{Least: 1001, Most: 1024}, <-heard)
	must.False(t, l.borrow(0, 1011))
	<-heard
	must.False(t, l.borrow(0, 3001) || l.borrow(1, 1) || l.borrow(-1, 1))
	must.Zero(t, len(heard))

	// With no driver, the unused loan is gone and there is no new one.
	leave()
	must.False(t, l.borrow(0, 1))
	defer attend(0)()
	must.Eq(t, Loan{}, <-heard)
}

func TestATurnEndsWithItsDriver(t *testing.T) {
	l, dir := open(t, testTerms)
	defer l.Close()
	ours, theirs := net.Pipe()
	ctx, leave := context.WithCancel(t.Context())
	var served sync.WaitGroup
	served.Go(func() { l.Serve(theirs) })
	news, atWork := make(chan News, 1), make(chan bool, 10)
	go Attend(ctx, ours, Driver{News: news, Lend: func(Loan) size.MiB { return 0 }, AtWork: func(is bool) { atWork <- is }})
	news <- News{Turn: &Turn{Paced: true, Held: 0.5, Watched: true}}
	turn := func() (heldFor, lasts time.Duration) {
		l.mu.Lock()
		defer l.mu.Unlock()
		return time.Duration(l.terms.card[0].held_for), time.Duration(l.terms.card[0].paced_until) - steadyNow()
	}

	// The test plays a front whose process works now and then, and rings no bell.
	tally, err := os.OpenFile(filepath.Join(dir, TallyName), os.O_WRONLY, 0)
	must.NoError(t, err)
	for len(atWork) == 0 {
		_, err := tally.WriteAt(binary.NativeEndian.AppendUint64(nil, uint64(steadyNow())), int64(unsafe.Offsetof(layout.worked_at)))
		must.NoError(t, err)
		time.Sleep(time.Millisecond)
	}
	must.True(t, <-atWork)
	heldFor, lasts := turn()
	must.Eq(t, 50*time.Millisecond, heldFor)
	must.LessEq(t, TurnLasts, lasts)
	// The supervisor has the tally mapped, and must outlive this.
	must.NoError(t, errors.Join(tally.Truncate(0), tally.Close()))
	for <-atWork {
	}

	leave()
	served.Wait()
	_, lasts = turn()
	must.Negative(t, lasts)
}
