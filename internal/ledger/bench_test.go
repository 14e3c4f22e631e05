package ledger

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/gpushare/gpushare/internal/model"
)

// The decision frees one share and admits the next, among waiters of 100 owners on 8 cards.
// Behind services no waiter earmarks a card, so each is held against all eight.
func BenchmarkAdmit(b *testing.B) {
	for _, waiters := range []int{1000, 10_000} {
		b.Run(fmt.Sprint(waiters, " waiters"), func(b *testing.B) {
			benchmarkAdmit(b, newNode(strings.Split("ABCDEFGH", "")...), waiters, quarter, fixed(3000), Request{Count: 2}, quarter, whole, borrowing(0, usable))
		})
		b.Run(fmt.Sprint(waiters, " waiters behind services"), func(b *testing.B) {
			n := newNode(strings.Split("ABCDEFGH", "")...)
			for i := range 32 {
				n.join(fmt.Sprint("service", i), quarter, stays)
			}
			clear(n.running)
			benchmarkAdmit(b, n, waiters, quarter, fixed(3000), Request{Count: 2}, whole)
		})
	}
}

func benchmarkAdmit(b *testing.B, n *node, waiters int, requests ...Request) {
	next := 0
	fill := func() {
		for ; len(n.queue) < waiters; next++ {
			id, r := fmt.Sprint(next), requests[next%len(requests)]
			n.now = n.now.Add(1)
			n.add(Claim{
				ID: id, Task: model.Task{Alloc: id}, Request: r, Auto: r.Max > 0,
				Owner: Owner{Name: fmt.Sprint(next % 100)}, Priority: 50 + next%7/6, Preemptible: next%5 == 0,
			})
		}
	}
	fill()
	for range 10 {
		n.pass(time.Hour / 12)
	}
	for b.Loop() {
		fill()
		for id := range n.running {
			n.end(id, 0)
			break
		}
		n.now = n.now.Add(time.Millisecond)
		for _, id := range n.Admit(n.now) {
			n.obey(id)
		}
	}
}
