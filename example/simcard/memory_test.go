package simcard

import (
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shoenig/test/must"
)

func TestUseSetsTheProcessTotalAndFreeKeepsTheContext(t *testing.T) {
	card := newNode(t, RTX4090).Card(0)
	output := succeed(t, card.Command("used", "use", "6GiB", "used", "use 10.4GB", "used", "free", "used", "use", "1MiB", "used"))
	must.Eq(t, []string{"8", "6152", "10658", "481", "481"}, strings.Fields(output))
}

func TestACardHoldsExactlyItsTotalLessReserveAndUnownedMemory(t *testing.T) {
	card := newNode(t, T4).Card(0)
	output, code := run(t, card.Command("total", "use", "14902MiB", "try", "14903MiB", "say", "carried on", "use", "14903MiB", "say", "unreached"))
	must.Eq(t, 1, code)
	must.StrHasPrefix(t, "14910\ntorch.OutOfMemoryError: CUDA out of memory.", output)
	must.StrContains(t, output, "carried on")
	must.StrNotContains(t, output, "unreached")
	must.Eq(t, 2, card.FailedAllocations())
}

func TestADeadProcessKeepsOthersOutWhileItsMemoryLingers(t *testing.T) {
	card := newNode(t, lingering(time.Hour)).Card(0)
	succeed(t, card.Command("use", "20GiB"))
	output, _ := run(t, card.Command("use", "20GiB"))
	must.StrContains(t, output, "CUDA out of memory")
	must.Eq(t, "21512\n", succeed(t, card.Command("use", "1GiB", "used")))
}

func TestLingeringEndsThoughNobodyWatchedTheDeath(t *testing.T) {
	card := newNode(t, lingering(50*time.Millisecond)).Card(0)
	succeed(t, card.Command("use", "20GiB"))
	succeed(t, card.Command("sleep", "50ms", "use", "20GiB"))
}

func TestManagedMemoryComesWithAContextAndTakesNoMoreThanIsFree(t *testing.T) {
	card := newNode(t, RTX4090).Card(0)
	output := succeed(t, card.Command("managed", "4GiB", "used", "managed", "100GiB", "used", "managed", "0MiB", "used"))
	must.Eq(t, []string{"4577", "24192", "481"}, strings.Fields(output))
	must.Eq(t, 1, card.MostProcesses())
}

func TestRacingProcessesNeverOverfillACardOrFailWithRoomLeft(t *testing.T) {
	node := newNode(t, lingering(time.Hour))
	steps := slices.Repeat([]string{"fork", "await", node.Signal("go"), "use", "1GiB", "end"}, 40)
	_, code := run(t, node.Card(0).Command(append(steps, "touch", node.Signal("go"), "wait")...))
	must.Eq(t, 1, code)
	must.Eq(t, 40-23, node.Card(0).FailedAllocations())
	awaitUsed(t, node.Card(0), 23*1024+8)
}

func TestProcessesKilledOrFrozenMidAllocationHoldUpNobodyAndLeakNothing(t *testing.T) {
	card := newNode(t, lingering(0)).Card(0)
	churn := append(slices.Repeat([]string{"use 1GiB", "managed 1GiB", "free", "managed 0MiB"}, 2000), "forever")
	for range 20 {
		frozen, killed := card.Command(churn...), card.Command(churn...)
		endFrozen, endKilled := start(t, frozen), start(t, killed)
		time.Sleep(rand.N(10 * time.Millisecond)) // picks the instruction
		must.NoError(t, frozen.Process.Signal(syscall.SIGSTOP))
		endKilled()
		succeed(t, card.Command("use", "21GiB"))
		endFrozen()
		must.Eq(t, "24192\n", succeed(t, card.Command("use", "24184MiB", "used")))
	}
}

func TestMostProcessesCountsThoseAliveTogether(t *testing.T) {
	node := newNode(t, lingering(time.Hour), lingering(time.Hour))
	succeed(t, node.Card(0).Command("use", "1GiB"))
	start(t, node.Card(0).Command("use", "1GiB", "forever"))
	awaitUsed(t, node.Card(0), 2056)
	succeed(t, node.Card(1).Command("use", "1GiB", "fork", "use", "1GiB", "end", "wait"))
	must.Eq(t, []int{1, 2, 3}, []int{node.Card(0).MostProcesses(), node.Card(1).MostProcesses(), node.MostProcesses()})
}

func TestAllocationsFailWithCUDAsWordsOnACardThatRefusesThem(t *testing.T) {
	for fault, want := range map[Fault]string{
		Exclusive:  "first\nRuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable",
		Prohibited: "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable",
		Lost:       "RuntimeError: CUDA error: unspecified launch failure",
	} {
		card := newNode(t, RTX4090).Card(0)
		card.Set(fault)
		output, code := run(t, card.Command("use", "1GiB", "say", "first", "fork", "use", "1GiB", "end", "wait"))
		must.Eq(t, 1, code)
		must.StrHasPrefix(t, want, output)
	}
}
