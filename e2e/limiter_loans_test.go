package e2e

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/control"
)

func TestLoanIsGrantedFirstAndNeverFromBookedMemory(t *testing.T) {
	n := startCUDANode(t, oneCard...)
	// The owner uses nothing yet, and could not wait if it had to.
	owner := n.cuda("memory = \"12GiB\"\nallocation_wait = \"0s\"", "say ready await @borrowed fill 100 touch @filled")
	owner.whenRunning()
	borrower := n.cuda(borrowing, "info alloc plain 14000MiB fill 100 alloc plain 1000MiB touch @borrowed await @filled")
	// The card has 23,936 MiB to give. The borrower is offered what the owner has not booked.
	out := borrower.ranOnce()
	containsAll(t, out, "total 19712\nplain 14000: 2\n", ": 0\nplain 1000: 2\n")
	must.Between(t, 23936-12288-768, sumOf(t, `free (\d+)`, out), 23936-12288-473-128)
	owner.ranOnce()
	must.Zero(t, n.Sim.Card(0).FailedAllocations())
}

func TestLoanIsTakenBackBeforeItsMemoryIsBooked(t *testing.T) {
	n := startCUDANode(t, oneCard...)
	borrower := n.cuda(borrowing, "need vmm 15000MiB say ready await @done")
	borrower.whenRunning()
	newcomer := n.cuda("memory = \"12GiB\"\nallocation_wait = \"0s\"", "fill 100")
	borrower.event("Yielding", newcomer.ID, "borrowed")
	newcomer.ranOnce()
	n.raise("done")
	borrower.succeeds()
	must.Zero(t, n.Sim.Card(0).FailedAllocations())
}

func TestLoanThatIsNoLongerUsedIsRepaid(t *testing.T) {
	n := startCUDANode(t, oneCard...)
	borrower := n.cuda(borrowing, "need plain 15000MiB release say ready await @done")
	borrower.whenRunning()
	n.awaitStatus(func(s control.Status) bool { return s.Cards[0].Used < 1000 })
	n.cuda(`memory = "18GiB"`, "fill 100").ranOnce()
	n.raise("done")
	borrower.ranOnce()
}

func TestBorrowerThatIsRefusedALoanRunsAgainWithALargerShare(t *testing.T) {
	n := startCUDANode(t, oneCard...)
	n.cuda(`memory = "16GiB"`, "say ready await @room").whenRunning()
	borrower := n.cuda(borrowing, "need plain 9000MiB")
	borrower.event("Retrying with a larger share")
	n.raise("room")
	borrower.succeeds()
	n.cuda(borrowing, "need plain 21GiB").fails("asked for 21,504 MiB", "with 20,480 MiB at most by borrowing", "raise gpu.memory_max")
}

func TestTaskThatAbusesItsLimiterHarmsOnlyItself(t *testing.T) {
	n := startCUDANode(t, oneCard...)
	vandal := filepath.Join(n.Sim.Dir(), "vandal")
	out, err := exec.Command("cc", "-Wall", "-Wextra", "-Werror", "-I../internal/limiter", "-o", vandal, "testdata/vandal.c").CombinedOutput()
	must.NoError(t, err, must.Sprint(string(out)))
	honest := n.cuda(borrowing, "need plain 5000MiB say ready await @flooding need plain 1000MiB touch @served await @done need plain 1000MiB")
	honest.whenRunning()

	const small = "memory = \"1GiB\"\nmemory_max = \"2GiB\""
	flood := n.shell(small, "HOG churn 1h 2>/dev/null & "+vandal+" garbage; touch @flooding; "+vandal+" flood & HOG await @served; "+vandal+" cut; sleep 1; echo done")
	// It claims to have been a victim, and no reading agrees.
	forger := n.shell(fourGiB, vandal+" forge; exit 1")
	readOnly := n.shell(small, "cd /.gpushare/limiter; for f in terms nvidia-0 new ../nvidia/lib/libcuda.so.1; do (echo >>$f) 2>/dev/null && echo $f; done; rm tally 2>/dev/null && echo tally; echo done")

	must.SliceEmpty(t, forger.fails("GPU out of memory within its share").Messages("Retrying"))
	readOnly.outputIs("done\n")
	flood.outputIs("done\n")
	n.raise("done")
	honest.ranOnce()
}
