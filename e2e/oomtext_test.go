package e2e

import (
	"fmt"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// loggedByRich is what rich's handler prints into a pipe, for a size of six characters.
func loggedByRich(asked string) string {
	return "[01/02/27 07:03:17] ERROR    Training has failed at step 12: CUDA  train.py:1234\n" +
		"                             out of memory. Tried to allocate                   \n" +
		"                             " + asked + " GiB. GPU 0 has a total                      \n" +
		"                             capacity of 23.52 GiB                              \n"
}

func TestTextsOfOtherKindsAndWrappedTextsDecideTheRerun(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	failsWith := func(text string) run {
		return n.submit(rig.Job{Config: gpuBlock(""), Shell: fmt.Sprintf(
			"echo attempt; [ $GPUSHARE_ATTEMPT = 2 ] || exec %s use 1GiB await %s warn '%s' exit 1", n.Sim.Workload(), n.signal("burst"), text)})
	}
	victims := []run{
		failsWith("[TensorRT-LLM][ERROR] CUDA runtime error in ::cudaMallocAsync(ptr, n, mCudaStream->get()): out of memory"),
		failsWith(loggedByRich("1.5000")),
	}
	greedy := failsWith(loggedByRich("218.96"))
	n.awaitLoad(3, 0)
	n.awaitUsedAbove(3<<10 - 1)
	_, stop := n.foreign(0, "use 20GiB forever")
	n.awaitForeign(20 << 10)
	n.raise("burst")

	greedy.fails(ownFault, "not rerun")
	must.Eq(t, "attempt\n", greedy.prints("stdout", "attempt"))
	for _, victim := range victims {
		victim.event(retrying, "Attempt 2 of 4")
	}
	stop()
	for _, victim := range victims {
		victim.succeeds()
		must.Eq(t, "attempt\nattempt\n", victim.prints("stdout", "attempt\nattempt"))
	}
}
