package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

const (
	twoGiB = `memory = "2GiB"`
	// A simulated GB10 has 124,610 MiB, less 8 GiB for the host and 256 MiB of reserved_memory.
	sparkUsable size.MiB = 116162
	// sparkIdle is what its host's programs use.
	sparkIdle = 3 * size.GiB
)

// spark is a node whose agent, plugins and doctor find a simulated card's memory in /proc/meminfo.
type spark struct {
	cudaNode
	host *simcard.Host
}

func startSpark(t *testing.T, spec simcard.Spec, plugin string, prepare func(*simcard.Card)) (s spark) {
	t.Helper()
	s.cudaNode = withCUDA(startNode(t, rig.NodeConfig{Cards: []simcard.Spec{spec}, Plugin: plugin, Prepare: func(n *rig.Node, config *rig.NodeConfig) (err error) {
		if s.host, err = n.Sim.Card(0).NewHost(); err != nil {
			return err
		}
		t.Cleanup(func() { must.NoError(t, s.host.Close()) })
		prepare(n.Sim.Card(0))
		config.BeforeStart = s.host.Enter
		return s.host.Set(sparkIdle, 0)
	}}))
	return s
}

// hostUses returns once the driver has read the card again.
func (s spark) hostUses(programs, cache size.MiB) {
	s.t.Helper()
	must.NoError(s.t, s.host.Set(programs, cache))
	s.awaitLists(0, 2)
}

func (s spark) withRAM(ram size.MiB, gpu, steps string) run {
	s.t.Helper()
	return s.submit(rig.Job{Steps: s.expand(steps), Config: gpuBlock(gpu), RAM: int(ram)})
}

// examine runs doctor with the agent's config, and these further files.
func (s spark) examine(more ...string) string {
	args, said := []string{"doctor", "-config", s.ConfigPath()}, make(chan string)
	for _, text := range more {
		path := filepath.Join(s.t.TempDir(), "more.hcl")
		must.NoError(s.t, os.WriteFile(path, []byte(text), 0o644))
		args = append(args, "-config", path)
	}
	go func() {
		keepThread()
		if err := s.host.Enter(); err != nil {
			said <- err.Error()
			return
		}
		out, _ := s.gpushare(args...) // its exit code depends on the machine
		said <- out
	}()
	return strings.Join(strings.Fields(<-said), " ")
}

func TestKindsGB10HoldsTasksToTheirShares(t *testing.T) {
	s := startSpark(t, simcard.GB10, "parking = true\n"+`watchdog { grace = "1h" }`, func(*simcard.Card) {})
	s.hostUses(sparkIdle, 120*size.GiB)
	card := s.awaitLoad(0, 0).Cards[0]
	must.Eq(t, []size.MiB{sparkUsable, 0}, []size.MiB{card.Room, card.Used}, must.Sprint("the page cache is nobody's tenant"))

	refused := s.cuda(twoGiB+"\npark = true\npreemptible = true", "nvml info alloc plain 9000MiB alloc plain 900MiB env LLAMA_ARG_FIT_TARGET env OLLAMA_GPU_OVERHEAD env CUPY_GPU_MEMORY_LIMIT")
	// The margin is what /proc/meminfo has available, less the budget of 1,024 MiB.
	must.Eq(t, "nvml free 1024 total 2048 used 1024\ncuda free 1024 total 1024\nplain 9000: 2\nplain 900: 0\n"+
		"LLAMA_ARG_FIT_TARGET=120506\nOLLAMA_GPU_OVERHEAD is unset\nCUPY_GPU_MEMORY_LIMIT is unset\n", refused.ranOnce())
	must.StrContains(t, fmt.Sprint(refused.alloc()), "would free nothing")

	// With an hour's grace, only the host's reserve can be the reason. No other task is on the card.
	s.awaitEmpty()
	s.share(twoGiB, "use 9000MiB use 119000MiB forever").fails("GPU share exceeded", "119,000 MiB")

	// Managed memory has nowhere to spill to, even for a task that has the whole card.
	containsAll(t, s.cuda("fraction = 1", "alloc managed 120GiB").ranOnce(), "managed 122880: 2")

	containsAll(t, s.examine(), "FAIL unified memory card 0 has 116,418 MiB of the host's 124,610 MiB", "set reserved { memory = 120514 }")
	containsAll(t, s.examine("client {\nreserved {\nmemory = 120514\n}\n}"), "ok unified memory", "Nomad offers only 4,096 MiB as RAM")
}

// This GB10's NVML does answer, with a total that leaves the host out.
func TestKindsGB10AdmitsOnlyWhatTheHostCanHold(t *testing.T) {
	s := startSpark(t, simcard.GB10, "", func(c *simcard.Card) { c.Clear(simcard.UnifiedMemory) })
	const hundred = `memory = "100GiB"`
	tooLarge := s.withRAM(30*size.GiB, hundred, "exit 0").await(rig.Ended)
	must.StrContains(t, fmt.Sprint(tooLarge), "cannot hold a share of 102,400 MiB beside 30,720 MiB of RAM")

	s.hostUses(40*size.GiB, 60*size.GiB)
	first := s.withRAM(10*size.GiB, hundred, "use 100GiB say ready await @first")
	s.awaitReason(first, "programs outside Nomad leave too little memory")
	s.awaitReason(first, "card 0 also holds the tasks' RAM, and the host's own 40,968 MiB")
	s.hostUses(sparkIdle, 100*size.GiB)
	first.prints("stdout", "ready")

	// 13,762 MiB are unbooked, but 6,144 of those are the first task's RAM. Either 5 GiB would fit, and both do not.
	second := s.withRAM(5*size.GiB, `memory = "5GiB"`, "use 5GiB")
	s.awaitReason(second, "other tasks hold the memory")
	s.raise("first")
	second.succeeds()

	// A whole card is what the task's own RAM leaves. The reserve holds 4 GiB of that.
	whole := s.withRAM(16*size.GiB, "fraction = 1", "env GPUSHARE_MEMORY_MIB")
	must.Eq(t, sparkUsable-(16-4)*size.GiB, sumOf(t, `=(\d+)`, whole.ranOnce()))
}

func TestKindsUnifiedPartWithNoFiguresGoesByTheLimiter(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]simcard.Fault{"no figure": simcard.UnknownUsage, "no list": simcard.NoProcessList} {
		t.Run(name, func(t *testing.T) {
			jetson := simcard.GB10
			jetson.Model, jetson.Capability, jetson.Total = "NVIDIA Thor", [2]int{11, 0}, 16*size.GiB
			s := startSpark(t, jetson, "", func(c *simcard.Card) { c.Set(fault) })
			must.Eq(t, 12*size.GiB-256, s.awaitStatus(func(s control.Status) bool { return len(s.Cards) > 0 && s.Cards[0].Readable }).Cards[0].Room,
				must.Sprint("the reserve is at most a quarter"))

			s.cuda(`memory = "6GiB"`, "alloc plain 9000MiB need plain 4GiB forever").prints("stdout", "plain 9000: 2\nplain 4096: 0\n")
			s.awaitStatus(func(s control.Status) bool {
				return slices.ContainsFunc(s.Cards[0].Holders, func(h control.Holder) bool { return h.Used != nil && *h.Used >= 4*size.GiB && *h.Used <= 5*size.GiB })
			})
			s.awaitNote("a task that goes round the limiter, or has none, is not stopped", true)
			containsAll(t, s.examine(), "is not stopped and can hang the host")
			// What it has taken is not counted again as the host's.
			s.cuda(`memory = "5GiB"`, "need plain 4GiB").ranOnce()
		})
	}
}

func TestKindsGH200IsAnOrdinaryCard(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: []simcard.Spec{simcard.GH200}})
	whole := n.submit(rig.Job{Steps: "use 90GiB env GPUSHARE_MEMORY_MIB", Config: gpuBlock("fraction = 1"), RAM: 2048})
	must.Eq(t, fmt.Sprintf("GPUSHARE_MEMORY_MIB=%d\n", simcard.GH200.Total-simcard.GH200.Reserve-256), whole.ranOnce())
}
