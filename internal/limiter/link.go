package limiter

import (
	"context"
	"encoding/json"
	"net"
	"sync"
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// This file is both ends of the connection between a Limiter and the driver, or
// the guard. It carries JSON, and a new driver meets old supervisors: add fields, but change none.

// answerWithin is how long a loan waits for the driver. The fronts wait a little longer.
const answerWithin = 2500 * time.Millisecond

// Loan, with a Least, asks for a loan of that size or,
// better, of Most. Without one it says that the loan is Most, and gets no answer.
type Loan struct {
	Card  int      `json:"card"`
	Least size.MiB `json:"least_mib,omitempty"`
	Most  size.MiB `json:"most_mib"`
}

// Count is what the tally has on a card that gave no figure for one of the attempt's processes.
type Count struct {
	Card int      `json:"card"`
	Used size.MiB `json:"used_mib"`
}

// word is a Limiter's message. It has one of its parts.
type word struct {
	*Loan
	AtWork  *bool  `json:"at_work,omitempty"`
	Counted *Count `json:"counted,omitempty"`
}

// News is the driver's message.
type News struct {
	Reading *Reading `json:"reading,omitempty"`
	Turn    *Turn    `json:"turn,omitempty"`
	// Lent answers the last request with the size of the loan, or 0.
	Lent *size.MiB `json:"lent_mib,omitempty"`
}

// link is one end.
type link struct {
	conn    net.Conn
	sending sync.Mutex
	answers chan size.MiB
}

func (k *link) hangUp() { _ = k.conn.Close() }

// send hangs up on a frozen peer, so that a late answer is never taken for another's.
func (k *link) send(message any) {
	k.sending.Lock()
	defer k.sending.Unlock()
	if k.conn.SetWriteDeadline(time.Now().Add(answerWithin)) != nil || json.NewEncoder(k.conn).Encode(message) != nil {
		k.hangUp()
	}
}

func (k *link) ask(request Loan) size.MiB {
	k.send(request)
	select {
	case lent := <-k.answers:
		return lent
	case <-time.After(answerWithin):
		k.hangUp()
		return 0
	}
}

// Serve is the Limiter's end. It returns when the driver has gone, or the attempt is over.
func (l *Limiter) Serve(conn net.Conn) {
	driver := &link{conn: conn, answers: make(chan size.MiB, 1)}
	if !l.meet(driver) {
		return
	}
	defer l.part(driver)
	for stream := json.NewDecoder(conn); ; {
		var message News
		if stream.Decode(&message) != nil {
			return
		}
		if message.Reading != nil {
			l.Observe(*message.Reading)
		}
		if message.Turn != nil {
			l.takeTurn(*message.Turn)
		}
		if message.Lent != nil {
			driver.answers <- *message.Lent
		}
	}
}

// meet tells a driver of the loans that it takes over.
func (l *Limiter) meet(driver *link) bool {
	l.lending.Lock()
	defer l.lending.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.terms == nil {
		return false
	}
	if l.driver != nil {
		l.driver.hangUp()
	}
	l.endTurns()
	l.driver = driver
	for i, c := range l.cards {
		driver.send(Loan{Card: i, Most: c.loan})
	}
	l.attend.Do(func() { close(l.attended) })
	return true
}

// part leaves no unused loan behind, as the next driver may give that memory away before it hears of it.
func (l *Limiter) part(driver *link) {
	close(driver.answers)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.driver != driver || l.terms == nil {
		return
	}
	l.endTurns()
	l.driver = nil
	for i := range l.cards {
		l.cards[i].offer = 0
		l.setLoan(i, l.cards[i].loan)
		l.repay(i)
	}
}

// Driver is the driver's part in one Limiter.
type Driver struct {
	News <-chan News
	// Lend returns the size of the loan.
	Lend func(Loan) size.MiB
	// AtWork is called while a Turn has Watched. It is also called with false when the connection has ended.
	AtWork  func(bool)
	Counted func(Count)
}

// Attend is the driver's end. It returns when the connection or the context has ended.
func Attend(ctx context.Context, conn net.Conn, driver Driver) {
	defer driver.AtWork(false)
	limiter := &link{conn: conn}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, limiter.hangUp)
	// Nothing is sent before the Limiter's first message: the supervisor may still be reading the request.
	forward := sync.OnceFunc(func() {
		go func() {
			for {
				select {
				case news := <-driver.News:
					limiter.send(news)
				case <-ctx.Done():
					return
				}
			}
		}()
	})
	for stream := json.NewDecoder(conn); ; {
		var message word
		if stream.Decode(&message) != nil {
			return
		}
		forward()
		switch {
		case message.AtWork != nil:
			driver.AtWork(*message.AtWork)
		case message.Counted != nil:
			driver.Counted(*message.Counted)
		case message.Loan != nil:
			if lent := driver.Lend(*message.Loan); message.Least > 0 {
				limiter.send(News{Lent: &lent})
			}
		}
	}
}
