package cudabuilds

import (
	"fmt"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
)

// torch is the command that runs these steps of testdata/torch_steps.py, with the node's signals for each %s.
func (n node) torch(steps string, signals ...any) string {
	for i, name := range signals {
		signals[i] = n.Sim.Signal(name.(string))
	}
	return n.python(newTorch, "torch_steps.py "+fmt.Sprintf(steps, signals...))
}

func TestTwoPyTorchProcessesOfATaskDivideOneShare(t *testing.T) {
	t.Parallel()
	n := startNode(t, 0)
	k := n.submit(share(6144), n.torch("take 3000 say first await %s", "done")+" &\n"+
		n.torch("await %s try 3000 try 500 say second await %s", "first", "done")+" && wait $!")
	k.says("first")
	n.raise("first")
	k.says("second")
	must.Eq(t, []string{"3000 refused", "500 granted"}, k.says("tried"))
	n.awaitWatchdog()
	n.raise("done")
	must.Zero(t, reruns(k.succeeds()))
	must.LessEq(t, 6144+n.card.Unowned, n.card.MostUsed())
}

func TestAPyTorchHogIsRefusedAndNotRerun(t *testing.T) {
	t.Parallel()
	n := startNode(t, 0)
	hog := n.submit(share(4096), n.torch("say started take 1000 take 9000"))
	a := hog.fails("9,000 MiB", "4,096 MiB", "not rerun")
	code, _ := a.Exit()
	must.Eq(t, 1, code)
	hog.says("torch.OutOfMemoryError:")
	must.Eq(t, []string{"1"}, hog.says("started"))
	must.Eq(t, 1000+contextSize+n.card.Unowned, n.card.MostUsed())
}

func TestAnHonestPyTorchTaskWaitsOutAForeignBurst(t *testing.T) {
	t.Parallel()
	n := startNode(t, simcard.RTX4090.Linger)
	honest := n.submit(share(6144)+`allocation_wait = "4m"`, n.torch("take 500 say ready await %s try 4000", "burst"))
	honest.says("ready")

	foreign := n.card.Command("use", "22000MiB", "touch", n.Sim.Signal("burst"), "await", n.Sim.Signal("over"))
	must.NoError(t, foreign.Start())
	t.Cleanup(func() { _, _ = foreign.Process.Kill(), foreign.Wait() })
	// PyTorch itself tries only twice.
	n.until("the allocation has found the card full again and again", func() bool { return n.card.FailedAllocations() > 2 })
	n.raise("over")

	must.Zero(t, reruns(honest.succeeds()))
	must.Eq(t, []string{"4000 granted"}, honest.says("tried"))
}

func TestATaskThatGoesRoundTheLimiterIsStoppedAndItsPyTorchVictimIsRerun(t *testing.T) {
	t.Parallel()
	// The hog's memory lingers for long enough that the victim runs into it on a busy machine.
	n := startNode(t, 5*time.Second)
	victim := n.submit(share(6144)+`allocation_wait = "0s"`, n.torch("take 500 say ready await %s take 4000 say trained", "burst"))
	victim.says("ready")
	hog := n.submit(share(4096), n.workload("use 20GiB touch "+n.Sim.Signal("burst")+" forever"))

	hog.fails("GPU share exceeded", "20,480 MiB")
	a := victim.succeeds()
	must.Eq(t, 1, reruns(a))
	retrying := a.Messages("Retrying after a neighbour's burst")
	must.Len(t, 1, retrying, must.Func(victim.describe))
	must.StrContains(t, retrying[0], hog.ID)
	victim.says("torch.OutOfMemoryError:")
	must.Eq(t, []string{"2"}, victim.says("trained"))
}
