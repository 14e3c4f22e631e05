// Package limiter makes a share look like a card to the programs in a task.
//
// The fronts, in c/, stand in for NVIDIA's libcuda and NVML. They count the
// memory of all the task's processes in one shared file, the tally, and hold it to
// the terms in another. This package is their other end, and runs in the supervisor.
//
// The task can write the tally, so nothing in it may decide anything about another task.
package limiter

// #include "layout.h"
import "C"

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/size"
)

const (
	// MaxCards is the most that one task can have under the limiter.
	MaxCards = C.MAX_CARDS
	// TallyName is the one file in a Limiter's folder that the task must be able to write.
	TallyName = "tally"
	// lateOverhead is the margin. Code and stacks come to the card late, with no allocation that could be refused.
	lateOverhead size.MiB = 128
)

// Terms are what one attempt may have on each of its cards. They cross the supervisor's socket.
type Terms struct {
	Cards []string `json:"cards"`
	// Limit is above Share for a borrower.
	Share size.MiB `json:"share_mib"`
	Limit size.MiB `json:"limit_mib"`
	// Total is what CUDA reports.
	Total size.MiB `json:"total_mib"`
	// Allowance is the part of the share that is set aside for a context.
	Allowance size.MiB `json:"allowance_mib"`
	// Offers is what the task could have on each card as it starts. It is nil for the share.
	Offers []size.MiB `json:"offers_mib"`
	// Wait is how long an allocation within the share waits for memory that others have taken.
	Wait time.Duration `json:"wait_ns"`
	// Whole is true if no other task can be on the cards.
	Whole bool `json:"whole"`
	// TakesTurns is true if its launches may be held back.
	TakesTurns bool `json:"takes_turns,omitempty"`
}

// margin lies inside the allowance, so that a task with one context finds its whole total free.
func (t Terms) margin() size.MiB { return min(lateOverhead, t.Allowance/4) }

// Limiter serves one attempt.
type Limiter struct {
	Terms
	opened time.Time
	// tallyFile is read, never mapped: the task could cut it short under a mapping.
	tallyFile *os.File
	listener  *net.UnixListener
	// attended is closed once a driver has come, and closed when the attempt is over.
	attended, closed chan struct{}
	attend           sync.Once

	// lending is held from a request to the driver until its answer.
	lending sync.Mutex

	mu sync.Mutex
	// terms is nil once closed.
	terms  *C.struct_terms
	cards  []card
	driver *link
	// Readings from before ignoredUntil are dropped.
	ignoredUntil time.Time
	// unheld is true once no turn may hold the attempt.
	unheld bool
	// stopReports is set while the driver is told when the attempt is at work.
	stopReports context.CancelFunc
}

// card is what is known of the attempt on one card.
type card struct {
	loan, offer size.MiB
	lentAt      time.Time
	// largestContext is the most overhead that one context has been seen to have.
	largestContext size.MiB
	// counted has the processes that have had a slot, for as long as the card lists them.
	counted map[int]bool
	turn    Turn
}

// Open makes the shared files in dir, which should be on a tmpfs.
func Open(dir string, terms Terms) (_ *Limiter, err error) {
	if len(terms.Cards) > MaxCards {
		return nil, fmt.Errorf("the limiter takes %d cards, not %d", MaxCards, len(terms.Cards))
	}
	l := &Limiter{Terms: terms, opened: time.Now(), cards: make([]card, len(terms.Cards)), attended: make(chan struct{}), closed: make(chan struct{})}
	defer func() {
		if err != nil {
			l.Close()
		}
	}()
	if l.tallyFile, err = create(filepath.Join(dir, TallyName), 0o666, C.sizeof_struct_tally); err != nil {
		return nil, err
	}
	termsFile, err := create(filepath.Join(dir, "terms"), 0o644, C.sizeof_struct_terms)
	if err != nil {
		return nil, err
	}
	defer func() { _ = termsFile.Close() }()
	memory, err := unix.Mmap(int(termsFile.Fd()), 0, C.sizeof_struct_terms, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	l.terms = (*C.struct_terms)(unsafe.Pointer(&memory[0]))
	if err := l.writeTerms(); err != nil || terms.Limit <= terms.Share {
		return l, err
	}
	return l, l.listen(dir)
}

func create(path string, mode os.FileMode, bytes int64) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return nil, err
	}
	return f, errors.Join(f.Chmod(mode), f.Truncate(bytes))
}

func (l *Limiter) writeTerms() error {
	t := l.terms
	t.cards, t.wait = C.int64_t(len(l.Cards)), C.int64_t(l.Wait)
	t.share, t.limit, t.total, t.margin = bytesOf(l.Share), bytesOf(l.Limit), bytesOf(l.Total), bytesOf(l.margin())
	t.oversubscribe = C.int64_t(flag(l.Whole))
	for i, uuid := range l.Cards {
		_, digits, _ := strings.Cut(uuid, "-")
		id, err := hex.DecodeString(strings.ReplaceAll(digits, "-", ""))
		if err != nil || len(id) != len(t.card[i].uuid) {
			return fmt.Errorf("%q is not a card's UUID", uuid)
		}
		copy(unsafe.Slice((*byte)(&t.card[i].uuid[0]), len(id)), id)
		if i < len(l.Offers) {
			l.cards[i].offer = l.Offers[i]
		}
		store(&t.card[i].stand_in, (l.Allowance - l.margin()).Bytes())
		l.setLoan(i, 0)
	}
	return nil
}

// setLoan needs l.mu.
func (l *Limiter) setLoan(card int, loan size.MiB) {
	l.cards[card].loan = loan
	store(&l.terms.card[card].ceiling, (l.Share + loan).Bytes())
	store(&l.terms.card[card].offer, min(l.Limit, max(l.Share+loan, l.cards[card].offer)).Bytes())
}

func bytesOf(amount size.MiB) C.int64_t { return C.int64_t(amount.Bytes()) }

func flag(set bool) int64 {
	if set {
		return 1
	}
	return 0
}

func store(field *C.int64_t, value int64) { atomic.StoreInt64((*int64)(field), value) }

// Close is for when the attempt's processes are gone. It returns what they were refused.
func (l *Limiter) Close() (report Report) {
	close(l.closed)
	if l.listener != nil {
		_ = l.listener.Close()
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.terms != nil {
		l.endTurns()
		report = l.report()
		_ = unix.Munmap(unsafe.Slice((*byte)(unsafe.Pointer(l.terms)), C.sizeof_struct_terms)) // fails only for a bad range
		l.terms = nil
	}
	if l.driver != nil {
		l.driver.hangUp()
	}
	_ = l.tallyFile.Close()
	return report
}
