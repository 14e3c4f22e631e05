package e2e

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/cudahog"
	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// These tests run cudahog, which uses libcuda as any program does. The workload goes round the limiter.

const fourGiB = `memory = "4GiB"`

// cudaNode has cudahog at the same path for host programs and for images.
type cudaNode struct {
	node
	hog string
}

func withCUDA(n node) cudaNode {
	n.t.Helper()
	hog, err := cudahog.Build(n.Sim.Dir())
	must.NoError(n.t, err)
	return cudaNode{n, hog}
}

func startCUDANode(t *testing.T, cards ...simcard.Spec) cudaNode {
	t.Helper()
	return withCUDA(startNode(t, rig.NodeConfig{Cards: cards}))
}

func (n cudaNode) in(t *testing.T) cudaNode { return cudaNode{n.node.in(t), n.hog} }

// expand writes out HOG, WORKLOAD, and each @signal.
func (n cudaNode) expand(script string) string {
	return strings.NewReplacer("HOG", n.hog, "WORKLOAD", n.Sim.Workload(), "@", n.signal("")+"/").Replace(script)
}

func (n cudaNode) shell(gpu, script string) run {
	n.t.Helper()
	return n.submit(rig.Job{Shell: n.expand(script), Config: gpuBlock(gpu)})
}

func (n cudaNode) cuda(gpu, steps string) run {
	n.t.Helper()
	return n.shell(gpu, "exec HOG "+steps)
}

// neighbour holds that much of a card until the test ends.
func (n cudaNode) neighbour(gpu string, held size.MiB) {
	n.t.Helper()
	n.share(gpu, fmt.Sprintf("use %dMiB say ready forever", held)).whenRunning()
}

// ranOnce requires success with no second attempt, and returns stdout.
func (r run) ranOnce() string {
	r.t.Helper()
	a := r.succeeds()
	must.SliceEmpty(r.t, a.Messages("Retrying"))
	must.SliceEmpty(r.t, a.Messages("Yielding"))
	must.SliceEmpty(r.t, a.Messages("No limiter"))
	return r.prints("stdout", "\n")
}

func sumOf(t *testing.T, pattern, text string) (sum size.MiB) {
	t.Helper()
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		n, err := strconv.Atoi(match[1])
		must.NoError(t, err)
		sum += size.MiB(n)
	}
	return sum
}

func TestMainJobSeesItsShareAsTheCard(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		cards []simcard.Spec
		total int
	}{"RTX 4090": {oneCard, 4096 - 768}, "H100": {[]simcard.Spec{simcard.H100}, 4096 - 1024}} {
		t.Run(name, func(t *testing.T) {
			n := startCUDANode(t, c.cards...)
			n.neighbour(`memory = "8GiB"`, 8000)
			must.Eq(t, fmt.Sprintf("nvml free %[1]d total 4096 used %d\ncuda free %[1]d total %[1]d\nplain %[3]d: 0\n", c.total, 4096-c.total, c.total*95/100),
				n.cuda(fourGiB, "nvml info fill 95 kernel").ranOnce())
			n.awaitAttribute("limit", "limiter")
		})
	}
}

func TestLimiterCountsEachCardApartInAnyOrder(t *testing.T) {
	n := startCUDANode(t, twoCards...)
	n.neighbour(`memory = "8GiB"`, 8000)
	// Two cards have twice the allowance.
	out := n.shell(fourGiB+"\ncount = 2", "HOG info fill 95 touch @filled await @seen & HOG await @filled; "+
		"CUDA_VISIBLE_DEVICES=1,0 HOG info fill 95 device 1 alloc plain 2000MiB touch @seen; wait").ranOnce()
	must.Eq(t, "cuda free 2560 total 2560\nplain 2432: 0\ncuda free 2560 total 2560\nplain 2432: 0\ndevice 1\nplain 2000: 2\n", out)
}

func TestLimiterLeavesRoomForOverheadThatGrowsLate(t *testing.T) {
	n := withCUDA(startNode(t, rig.NodeConfig{Cards: oneCard, Plugin: "watchdog {\ntolerance = \"0MiB\"\ngrace = \"0s\"\n}"}))
	r := n.cuda(fourGiB, "fill 100 touch @filled await @measured fill 100 stack 100MiB touch @grown await @seen info")
	n.awaitSignal("filled")
	n.awaitLists(0, 3)
	n.raise("measured")
	n.awaitSignal("grown")
	n.awaitLists(0, 3)
	n.raise("seen")
	containsAll(t, r.ranOnce(), "stack 100: 0\ncuda free 0 total 3328\n")
}

func TestMainJobProcessesOfATaskShareItsShare(t *testing.T) {
	n := startCUDANode(t, oneCard...)
	script, want := "HOG need plain 3000MiB touch @held await @done >/dev/null & HOG await @held; ", ""
	for _, via := range []string{"symbol", "ptsz"} {
		script, want = script+"HOG via "+via, want+"via "+via+"\n"
		for _, kind := range strings.Fields("plain vmm pitch managed array array3d mipmap async pool graph captured") {
			script += fmt.Sprintf(" alloc %[1]s 3000MiB alloc %[1]s 500MiB release", kind)
			want += fmt.Sprintf("%[1]s 3000: 2\n%[1]s 500: 0\nreleased\n", kind)
		}
		// All that each kind took has been given back.
		script, want = script+" alloc plain 2100MiB; ", want+"plain 2100: 0\n"
	}
	// A graph shows its cost only once it has the memory, so it is tried apart from the card's high-water mark.
	blocks := regexp.MustCompile(` alloc (graph|captured) 3000MiB|(graph|captured) 3000: 2\n`)
	must.Eq(t, blocks.ReplaceAllString(want, ""), n.shell(`memory = "6GiB"`, blocks.ReplaceAllString(script, "")+"touch @done; wait").ranOnce())
	must.LessEq(t, 6144+simcard.RTX4090.Unowned, n.Sim.Card(0).MostUsed())
	must.Eq(t, want, n.shell(`memory = "6GiB"`, strings.ReplaceAll(script+"touch @done; wait", "@", "@again-")).ranOnce())
	must.Zero(t, n.Sim.Card(0).FailedAllocations())
}

func TestLimiterHoldsThreadsAndProcessesThatRace(t *testing.T) {
	n := startCUDANode(t, simcard.T4)
	// Until they are measured, the contexts count as twice the share.
	const share, block = 3072, 16
	script := "for i in $(seq 16); do HOG info touch @ready$i await @go race 64 16MiB touch @raced$i await @done & done; " +
		"for i in $(seq 16); do HOG await @ready$i; done; touch @go; for i in $(seq 16); do HOG await @raced$i; done; touch @done; wait"
	out := n.submit(rig.Job{Shell: n.expand(script), Config: gpuBlock(`memory = "3GiB"`), RAM: 512}).ranOnce()
	must.Eq(t, 16, strings.Count(out, "raced"))
	// The racers got all of the share that their contexts left, and no more.
	must.Between(t, share-16*simcard.T4.Context-block, sumOf(t, `raced (\d+)`, out), share-16*simcard.T4.Context)
	must.LessEq(t, share+simcard.T4.Unowned, n.Sim.Card(0).MostUsed())
}

func TestLimiterKeepsNoCountOrLockOfAProcessThatIsGone(t *testing.T) {
	n := startCUDANode(t, oneCard...)
	for name, c := range map[string]struct{ script, want string }{
		"killed":                {"HOG need plain 3000MiB touch @a forever & HOG await @a; kill -9 $!; wait; HOG need plain 3001MiB", "plain 3000: 0\nplain 3001: 0\n"},
		"killed in mid-call":    {"for i in $(seq 20); do HOG info touch @b$i churn 1h >/dev/null & HOG await @b$i; kill -9 $!; wait; done 2>/dev/null; HOG need plain 3600MiB", "plain 3600: 0\n"},
		"exec":                  {"HOG need plain 3000MiB exec need plain 3001MiB", "plain 3000: 0\nplain 3001: 0\n"},
		"a child's end":         {"HOG need plain 3000MiB fork exit 0 end wait alloc plain 1000MiB", "plain 3000: 0\nplain 1000: 2\n"},
		"a child that outlives": {"HOG need plain 3000MiB fork forever end; HOG need plain 3001MiB", "plain 3000: 0\nplain 3001: 0\n"},
		"a context's end":       {"HOG need plain 3000MiB reset need plain 3001MiB", "plain 3000: 0\nreset\nplain 3001: 0\n"},
		"a large context's end": {"HOG stack 2000MiB sleep 1500ms reset need plain 2500MiB", "stack 2000: 0\nreset\nplain 2500: 0\n"},
		"frozen in mid-call": {"HOG info touch @c churn 1h >/dev/null & HOG await @c; for i in $(seq 10); do kill -STOP $!; " +
			"HOG alloc plain 9000MiB alloc plain 2000MiB reset; kill -CONT $!; done | sort -u; kill $!", "plain 2000: 0\nplain 9000: 2\nreset\n"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			must.Eq(t, c.want, n.in(t).shell(fourGiB, c.script).ranOnce())
		})
	}
}

// burstAgainst has a foreign program take the card from a task that has started. It returns once the task has met the shortage.
func (n cudaNode) burstAgainst(r run) (end func()) {
	n.t.Helper()
	r.whenRunning()
	_, end = n.foreign(0, "use 22000MiB touch "+n.signal("burst")+" forever")
	eventually(n.t, func() error { return expect(n.Sim.Card(0).FailedAllocations() > 0, "no allocation has failed") })
	return end
}

const honest = "info say ready await @burst need plain 3000MiB say trained"

func TestMainJobHonestTaskWaitsOutABurst(t *testing.T) {
	n := startCUDANode(t, oneCard...)
	r := n.cuda(fourGiB, honest)
	time.AfterFunc(3*time.Second, n.burstAgainst(r))
	must.Eq(t, "cuda free 3328 total 3328\nready\nplain 3000: 0\ntrained\n", r.ranOnce())
	must.Eq(t, "", r.output("stderr"))
}

func TestLimiterVictimOfALongBurstIsRerunWithNoText(t *testing.T) {
	n := startCUDANode(t, oneCard...)
	r := n.cuda(fourGiB, honest)
	end := n.burstAgainst(r)
	began := time.Now()
	r.event(retrying, "outside gpushare", "22,000 MiB")
	must.Greater(t, 29*time.Second, time.Since(began))
	end()
	r.succeeds()
	must.Eq(t, 2, strings.Count(r.prints("stdout", "trained"), "ready"))
	must.StrNotContains(t, r.output("stderr"), "memory")
}

func TestLimiterWaitsOnceForEachShortage(t *testing.T) {
	n := startCUDANode(t, oneCard...)
	card := n.Sim.Card(0)
	r := n.cuda(fourGiB+"\nallocation_wait = \"5s\"",
		"info say ready await @burst alloc plain 3000MiB touch @gave-up await @counted alloc plain 2900MiB alloc plain 100MiB touch @tried await @again alloc plain 3000MiB")
	end := n.burstAgainst(r)
	n.awaitSignal("gave-up")
	failed := card.FailedAllocations()
	n.raise("counted")
	n.awaitSignal("tried")
	must.Eq(t, failed+1, card.FailedAllocations())

	end()
	n.awaitStatus(func(s control.Status) bool { return s.Cards[0].Used < 1000 })
	n.awaitLists(0, 2)
	_, end = n.foreign(0, "use 22000MiB touch "+n.signal("again")+" forever")
	eventually(t, func() error { return expect(card.FailedAllocations() > failed+2, "it has not tried again") })
	end()
	must.StrHasSuffix(t, "plain 3000: 2\nplain 2900: 2\nplain 100: 0\nplain 3000: 0\n", r.ranOnce())
}

func TestMainJobHogIsRefusedAndToldWhatWouldWork(t *testing.T) {
	n := startCUDANode(t, oneCard...)
	hog := n.cuda(fourGiB, "need plain 9000MiB")
	a := hog.fails("GPU out of memory", "asked for 9,000 MiB", "its share is 4,096 MiB", "not rerun")
	must.SliceEmpty(t, a.Messages("Retrying"))
	must.Eq(t, "", hog.output("stderr"))
	must.Less(t, 1024, n.Sim.Card(0).MostUsed())
	n.cuda(regexp.MustCompile(`memory = "\w+"`).FindString(hog.event("To give it more")), "need plain 9000MiB").ranOnce()

	n.cuda(fourGiB, "need vmm 400GiB").fails("asked for 409,600 MiB", "no share that large")
	n.cuda(`memory = "auto"`, "need async 400GiB").fails("asked for 409,600 MiB", "no share that large")
}

func TestGraphPastTheShareOfAFullCardIsNoShortage(t *testing.T) {
	n := startCUDANode(t, oneCard...)
	n.neighbour(`memory = "19GiB"`, 19000)
	n.cuda(fourGiB+"\nallocation_wait = \"1h\"", "need plain 3000MiB need graph 3000MiB").fails("asked for more than it had left", "not rerun")
}

func TestVictimThatItsLauncherEndsInTheWaitIsRerun(t *testing.T) {
	n := startCUDANode(t, oneCard...)
	r := n.shell(fourGiB, "HOG "+honest+" & [ $GPUSHARE_ATTEMPT = 1 ] && WORKLOAD await @impatient && kill $!; wait $!")
	end := n.burstAgainst(r)
	eventually(t, func() error { return expect(n.Sim.Card(0).FailedAllocations() > 1, "it is not waiting") })
	n.raise("impatient")
	r.event(retrying, "outside gpushare")
	end()
	r.succeeds()
}

func TestReuseInAPoolTakesNothingFromOthers(t *testing.T) {
	n := startCUDANode(t, oneCard...)
	reuse := filepath.Join(n.Sim.Dir(), "reuse")
	out, err := exec.Command("cc", "-Wall", "-Wextra", "-Werror", "-o", reuse, "testdata/reuse.c", "-L"+n.Sim.LibraryDir(), "-lcuda").CombinedOutput()
	must.NoError(t, err, must.Sprint(string(out)))
	// The share has room for the pool's block and one more, but not for a third.
	script := reuse + " @reusing & WORKLOAD await @reusing; HOG " + strings.Repeat("need plain 2000MiB release ", 300) + ">/dev/null && kill $! && echo done"
	must.Eq(t, "done\n", n.shell(`memory = "6GiB"`, script).ranOnce())
}

func TestLimiterRefusalThatIsHandledIsNoFailure(t *testing.T) {
	n := startCUDANode(t, oneCard...)
	refusals := strings.Repeat("alloc plain 9000MiB ", 300)
	plain, refused := n.cuda(fourGiB, "need plain 1MiB"), n.cuda(fourGiB, refusals+"need plain 1MiB")
	must.Len(t, len(plain.succeeds().Events()), refused.succeeds().Events())

	// It goes on with less, and later fails for another reason. `try` prints the error, as programs log it.
	for _, gpu := range []string{fourGiB, borrowing} {
		a := n.cuda(gpu, "try 30GiB need plain 1000MiB exit 3").fails()
		code, message := a.Exit()
		must.Eq(t, 3, code)
		must.Eq(t, "", message)
		must.SliceEmpty(t, a.Messages("Retrying"))
	}
	n.awaitStatus(func(s control.Status) bool { return len(s.Verdicts) == 0 })
}

func TestTextThatNoShortageExplainsIsVoidOnceTheTaskHasGrown(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	r := n.share(fourGiB, "use 1GiB try 30GiB sleep 1200ms use 3GiB await "+n.signal("seen")+" exit 3")
	n.awaitUsedAbove(3000)
	n.raise("seen")
	_, message := r.fails().Exit()
	must.Eq(t, "", message)
}

func TestMainJobTaskThatGoesRoundTheLimiterIsStoppedAndItsVictimRerun(t *testing.T) {
	n := startCUDANode(t, lingering(longLinger)...)
	waits, cannot := n.cuda(fourGiB, honest), n.cuda(fourGiB+"\nallocation_wait = \"0s\"", honest)
	waits.whenRunning()
	cannot.whenRunning()
	round := n.shell(fourGiB, "exec WORKLOAD use 22000MiB touch @burst forever")
	round.fails("GPU share exceeded", "22,000 MiB", "The limiter could not refuse")
	cannot.event(retrying, round.ID)
	cannot.succeeds()
	waits.ranOnce()
}

func TestLimiterCountsAProcessThatGoesRoundIt(t *testing.T) {
	n := startCUDANode(t, oneCard...)
	r := n.shell(fourGiB, "WORKLOAD use 2000MiB await @done & HOG await @seen alloc plain 2000MiB alloc plain 1000MiB touch @done; wait")
	n.awaitUsedAbove(2000)
	n.awaitLists(0, 2)
	n.raise("seen")
	must.Eq(t, "plain 2000: 2\nplain 1000: 0\n", r.ranOnce())
}

func TestLimiterHoldsWhileTheAgentIsStopped(t *testing.T) {
	fragile := startFragileNode(t, oneCard)
	n := withCUDA(fragile.node)
	const steps = "need plain 1MiB say ready await @stopped alloc plain 1000MiB alloc plain 19000MiB alloc plain 5000MiB touch @"
	fixed, borrower := n.cuda(fourGiB, steps+"fixed"), n.cuda(borrowing, steps+"borrower await @back alloc plain 5000MiB")
	for _, r := range []run{fixed, borrower} {
		r.whenRunning()
		r.await(rig.Started)
	}
	fragile.stopAgent(func() {
		n.awaitProcesses(driverProgram, 0)
		n.raise("stopped")
		n.awaitSignal("fixed")
		n.awaitSignal("borrower")
	})
	const want = "plain 1: 0\nready\nplain 1000: 0\nplain 19000: 2\nplain 5000: 2\n"
	must.Eq(t, want, fixed.ranOnce())
	n.raise("back")
	must.Eq(t, want+"plain 5000: 0\n", borrower.ranOnce())
}

func TestLimiterAndTheHardLimitHoldTogether(t *testing.T) {
	n := startCUDANode(t, hardLimitCard(t)...)
	n.awaitAttribute("limit", "driver")
	must.Eq(t, "1\ncuda free 3328 total 3328\nplain 9000: 2\n4096\n",
		n.shell(fourGiB, "echo $GPUSHARE_FRAMEWORK_FRACTION; HOG info alloc plain 9000MiB; WORKLOAD total").ranOnce())
}

func TestWholeCardMayOversubscribeManagedMemory(t *testing.T) {
	n := startCUDANode(t, oneCard...)
	must.Eq(t, "managed 40960: 0\n", n.cuda("fraction = 1", "alloc managed 40GiB").ranOnce())
}
