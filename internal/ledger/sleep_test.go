package ledger

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/size"
)

func TestSteadyGrowthIsCountedAhead(t *testing.T) {
	// Beside the service, 12,256 MiB are free.
	for every, sleepsAt := range map[time.Duration]size.MiB{500 * time.Millisecond: 8000, 5 * time.Second: 11000} {
		n := newNode("A")
		n.join("idle", fixed(12000), sleeps)
		n.idle("idle")
		var game size.MiB
		for len(n.yielders()) == 0 && game < usable {
			game += 1000
			n.pass(every)
			n.see("A", Pressure{Steady: game})
		}
		must.Eq(t, sleepsAt, game)
	}
}

func TestAYieldThatIsTakenBackCanBeAskedForAgain(t *testing.T) {
	n := newNode("A")
	n.join("asleep", fixed(16000), sleeps)
	n.sleep("asleep")
	n.join("busy", fixed(16000), sleeps)
	n.edit("busy", func(c *Claim) { c.Service.TurnEnds = n.now })
	for range 2 {
		n.wake("asleep")
		must.Eq(t, []string{"busy"}, n.yielders())
		must.True(t, n.Promised("asleep"))
		n.edit("busy", func(c *Claim) { c.Yielding = true })

		n.sleep("asleep")
		must.False(t, n.Promised("asleep"))
		n.edit("busy", func(c *Claim) { c.Yielding = false })
		n.pass(time.Second)
		must.SliceEmpty(t, n.yielders())
	}
}

func TestATaskThatParksKeepsToItsCardAndTakesNoNewLoan(t *testing.T) {
	n := newNode("A", "B")
	n.join("parks", borrowing(16000, usable), preemptible)
	own := n.on("parks")
	n.edit("parks", func(c *Claim) { c.Request.Pinned, c.Yielding = []string{own}, true })
	lent, _ := n.Lend("parks", own, 100, 100, n.now)
	must.Zero(t, lent)

	n.join("urgent", Request{Count: 1, Memory: 16000, Cards: []string{own}}, priority(90))
	n.move("parks", Waiting, func(c *Claim) { c.Yielding = false })
	n.pass(time.Minute)
	must.Eq(t, own, n.on("urgent"))
	must.Eq(t, []string{own}, n.waiter("parks").Cards)
	n.exit("urgent")
	must.Eq(t, own, n.on("parks"))
}
