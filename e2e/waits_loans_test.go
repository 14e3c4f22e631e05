package e2e

import (
	"fmt"
	"slices"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// Nobody pays for another's loan.

// ownerOfTheRest books all that three shares of 4 GiB leave, and fills it at the signal "fill".
func (n waitNode) ownerOfTheRest() run {
	n.t.Helper()
	const rest = 23936 - 3*4096
	return n.cuda(fmt.Sprintf(`memory = "%dMiB"`, rest)+intolerant, fmt.Sprintf("say ready await @fill use %dMiB", rest))
}

// smallBorrowers each try for 250 MiB above their share, which is within the watchdog's tolerance.
func (n waitNode) smallBorrowers() (borrowers []run) {
	n.t.Helper()
	for range 3 {
		borrowers = append(borrowers, n.cuda(borrowing, "use 4GiB await @borrow try 4346MiB say ready await @done"))
	}
	for _, b := range borrowers {
		n.awaitUse(b, 4096)
	}
	n.raise("borrow")
	return borrowers
}

func TestWaitsSmallLoansAreBackBeforeTheirOwnerStarts(t *testing.T) {
	bothWays(t, rig.NodeConfig{}, func(_ *testing.T, n waitNode) {
		borrowers := n.smallBorrowers()
		for _, b := range borrowers {
			n.awaitUse(b, 4346)
		}
		n.raise("fill")
		n.ownerOfTheRest().meetsNoError()
		n.raise("done")
		for _, b := range borrowers {
			b.succeeds()
		}
	})
}

func TestWaitsSmallLoansDoNotStayInBookedMemory(t *testing.T) {
	bothWays(t, rig.NodeConfig{}, func(_ *testing.T, n waitNode) {
		owner := n.ownerOfTheRest()
		owner.isReady(1)
		borrowers := n.smallBorrowers()
		for _, b := range borrowers {
			b.awaitLogs("stdout", func(logs string, a rig.Alloc) bool { return logs != "" || len(a.Messages("Yielding")) > 0 }, "shows no try")
		}
		n.awaitLists(0, 2)
		n.awaitStatus(func(s control.Status) bool {
			return s.Cards[0].Lingering == 0 && !slices.ContainsFunc(s.Cards[0].Holders, func(h control.Holder) bool { return h.Loan > 0 })
		})
		n.raise("fill")
		owner.meetsNoError()
		n.raise("done")
		for _, b := range borrowers {
			b.succeeds()
		}
	})
}

func TestWaitsGuestThatNomadRestartsFindsItsRoomUnlent(t *testing.T) {
	n := startWaitNode(t, rig.NodeConfig{DevicePlugin: true, Drivers: []string{"raw_exec"}})
	j := mixedNode{node: n.node}.guestJob("raw_exec", 12, "use 12GiB say ready await "+n.signal("crash")+" sleep 1s exit 1")
	j.Restart = "attempts = 1\ndelay = \"10s\"\nmode = \"fail\""
	guest := n.submit(j)
	n.awaitHolder(guest, 12288)
	borrower := n.cuda(borrowing, "say ready await @grow try 18000MiB say tried await @done")
	borrower.isReady(1)
	n.raise("crash")
	n.awaitStatus(func(s control.Status) bool { return s.Cards[0].Booked == 4096 })
	n.raise("grow")
	borrower.prints("stderr", "out of memory")
	guest.isReady(2)
	must.Zero(t, n.Sim.Card(0).FailedAllocations())
}

func TestWaitsBorrowerOutwaitsABatchJobThatHasRunForLong(t *testing.T) {
	n := startWaitNode(t, rig.NodeConfig{})
	batch := n.cuda(sixteenGiB, "use 16GiB sleep 61s say ready await @done")
	batch.isReady(1)
	borrower := n.cuda(borrowing, "use 10000MiB")
	n.awaitReason(borrower, batch.ID)
	n.fragile.stopAgent(func() {})
	n.awaitReason(borrower, batch.ID)
	n.raise("done")
	borrower.succeeds()
}

func TestWaitsBorrowerYieldsBeforeAnotherDriversTaskStarts(t *testing.T) {
	t.Parallel()
	for name, delay := range map[string]string{"at once": "", "after 4s": "sleep 4s "} {
		t.Run(name, func(t *testing.T) {
			bothWays(t, rig.NodeConfig{DevicePlugin: true, Drivers: []string{"raw_exec"}}, func(t *testing.T, n waitNode) {
				borrower := n.shell(borrowing+"\nyield_signal = \"SIGUSR1\"",
					"trap 'sleep 1; echo saved; exit' USR1; HOG use 18000MiB say ready await @done & wait $!")
				borrower.isReady(1)
				n.awaitUse(borrower, 18000)
				guest := mixedNode{node: n.node}.guest("raw_exec", 12, delay+"use 12GiB say ready await "+n.signal("leave"))
				guest.isReady(1)
				n.awaitHolder(guest, 12288)
				borrower.event("Yielding", "SIGUSR1")
				must.Eq(t, "ready\nsaved\n", borrower.prints("stdout", "saved\n"))

				n.raise("leave")
				guest.meetsNoError()
				n.raise("done")
				succeedsWith("ready", "saved", "ready")(t, borrower)
				must.Zero(t, n.Sim.Card(0).FailedAllocations())
			})
		})
	}
}
