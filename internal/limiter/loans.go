package limiter

// #include "layout.h"
import "C"

import (
	"context"
	"time"
	"unsafe"

	"golang.org/x/time/rate"

	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/statefile"
)

const (
	// loanStep spares a program that grows in small pieces a loan for each.
	loanStep size.MiB = 64
	// keepUnusedLoan spares a program that frees and allocates in turn a loan for each turn.
	keepUnusedLoan = time.Second
	// A front sends its request as soon as it has connected. One that is frozen must not hold up the others.
	requestWithin = 100 * time.Millisecond
	// loansPerSecond bounds what a flood costs the node. A burst of twice that takes any card in steps.
	loansPerSecond = 1000
)

func (l *Limiter) listen(dir string) (err error) {
	if l.listener, err = statefile.Listen("unixpacket", dir, "loans", 0o666); err == nil {
		go l.serveLoans()
	}
	return err
}

// serveLoans takes one request at a time, so a task that floods it delays only itself.
func (l *Limiter) serveLoans() {
	pace := rate.NewLimiter(loansPerSecond, 2*loansPerSecond)
	for pace.Wait(context.Background()) == nil {
		conn, err := l.listener.Accept()
		select {
		case <-l.closed:
			return
		default:
		}
		if err != nil {
			continue
		}
		var request C.struct_loan_request
		_ = conn.SetReadDeadline(time.Now().Add(requestWithin)) // fails only once closed
		n, _ := conn.Read(unsafe.Slice((*byte)(unsafe.Pointer(&request)), C.sizeof_struct_loan_request))
		if n == C.sizeof_struct_loan_request && l.borrow(int(request.card), roundUp(int64(request.ceiling))-l.Share) {
			_, _ = conn.Write([]byte{1}) // the process may be gone
		}
		_ = conn.Close()
	}
}

// borrow reports whether the loan on the card is now at least that large.
func (l *Limiter) borrow(card int, least size.MiB) bool {
	if card < 0 || card >= len(l.cards) || l.Share+least > l.Limit {
		return false
	}
	// A program can be quicker than the driver that has just launched it.
	select {
	case <-l.attended:
	case <-time.After(time.Until(l.opened.Add(answerWithin))):
	}
	l.lending.Lock()
	defer l.lending.Unlock()
	l.mu.Lock()
	driver, loan := l.driver, l.cards[card].loan
	l.mu.Unlock()
	if loan < least && driver != nil {
		loan = driver.ask(Loan{Card: card, Least: least, Most: min(least.RoundUp(loanStep), l.Limit-l.Share)})
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if loan < least || l.terms == nil {
		return false
	}
	l.cards[card].lentAt = time.Now()
	l.setLoan(card, loan)
	return true
}

// repay gives back the part of a loan that is not in use. It needs l.mu.
func (l *Limiter) repay(card int) {
	had := l.cards[card].loan
	if had == 0 || !l.lending.TryLock() {
		return
	}
	defer l.lending.Unlock()
	needed := func() size.MiB { return min(had, max(0, l.use(card)-l.Share)) }
	loan := needed()
	if loan == had {
		return
	}
	// A front counts first and then reads the ceiling. So it sees the lower one, or the second look sees its count.
	l.setLoan(card, loan)
	l.setLoan(card, max(loan, needed()))
	if l.driver != nil {
		l.driver.send(Loan{Card: card, Most: l.cards[card].loan})
	}
}
