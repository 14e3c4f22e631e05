package cudahog

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
)

// A bench has the program and a kit to make simulated nodes from.
type bench struct {
	program string
	kit     *simcard.Kit
}

// node has a card with 8,000 MiB free and another with 4,000, on which a context costs 100.
func (b bench) node(t *testing.T) *simcard.Node {
	t.Helper()
	large := simcard.Spec{Model: "large", Total: 8000, Context: 100}
	small := simcard.Spec{Model: "small", Total: 4000, Context: 100}
	node, err := b.kit.NewNode(t.TempDir(), large, small)
	must.NoError(t, err)
	t.Cleanup(func() { must.NoError(t, node.Close()) })
	return node
}

// run returns the lines of both streams, joined by commas, and then the exit code.
func (b bench) run(t *testing.T, node *simcard.Node, steps string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), b.program, strings.Fields(steps)...)
	cmd.Env = node.Env()
	out, _ := cmd.CombinedOutput() // the exit code is returned
	return fmt.Sprint(strings.ReplaceAll(string(out), "\n", ", "), "exit ", cmd.ProcessState.ExitCode())
}

func TestOnTheSimulatedCard(t *testing.T) {
	program, err := Build(t.TempDir())
	must.NoError(t, err)
	kit, err := simcard.Build(t.TempDir())
	must.NoError(t, err)
	b := bench{program, kit}

	for _, how := range []string{"symbol", "proc", "ptsz"} {
		for _, kind := range strings.Fields("plain pitch array array3d mipmap vmm async pool graph captured") {
			t.Run(kind+" via "+how, func(t *testing.T) {
				node := b.node(t)
				got := b.run(t, node, fmt.Sprintf("via %s need %s 4800MiB info alloc %[2]s 4800MiB info release info kernel", how, kind))
				must.Eq(t, fmt.Sprintf("via %s, %s 4800: 0, cuda free 3100 total 8000, %[2]s 4800: 2, cuda free 3100 total 8000, "+
					"released, cuda free 7900 total 8000, exit 0", how, kind), got)
				must.Eq(t, 4900, node.Card(0).MostUsed())
				must.Eq(t, 1, node.Card(0).FailedAllocations())
			})
		}
	}

	for name, c := range map[string]struct{ steps, want string }{
		"managed memory may oversubscribe": {"need managed 9000MiB info release info",
			"managed 9000: 0, cuda free 0 total 8000, released, cuda free 7900 total 8000, exit 0"},
		"need fails with no text": {"need plain 9000MiB", "exit 1"},
		"fill":                    {"fill 50 nvml", "plain 3950: 0, nvml free 3950 total 8000 used 4050, exit 0"},
		"a stack is overhead":     {"stack 300MiB info reset info", "stack 300: 0, cuda free 7600 total 8000, reset, cuda free 7900 total 8000, exit 0"},
		"a reset frees only the context's memory": {"need plain 1000MiB need vmm 200MiB need async 64MiB reset info release info",
			"plain 1000: 0, vmm 200: 0, async 64: 0, reset, cuda free 7636 total 8000, released, cuda free 7900 total 8000, exit 0"},
		"each device has its own memory": {"need pool 320MiB device 1 nvml need vmm 200MiB info release device 0 info",
			"pool 320: 0, device 1, nvml free 4000 total 4000 used 0, vmm 200: 0, cuda free 3700 total 4000, released, device 0, cuda free 7900 total 8000, exit 0"},
		"threads race": {"race 64 100MiB release info", "raced 7900, released, cuda free 7900 total 8000, exit 0"},
		"a child owns nothing of its parent's": {"need plain 1000MiB fork release say end info end wait info",
			"plain 1000: 0, released, end, cuda free 6800 total 8000, cuda free 6900 total 8000, exit 0"},
		"a child's failure is the parent's": {"fork exit 3 end wait", "cudahog: a child failed, exit 1"},
		"exec frees everything":             {"need vmm 1000MiB exec info", "vmm 1000: 0, cuda free 7900 total 8000, exit 0"},
		"a fork with no end":                {"fork info", "cudahog: a fork has no end: write fork STEPS end, exit 2"},
		"an unknown kind":                   {"alloc heap 1MiB", `cudahog: unknown kind of allocation "heap", exit 2`},
	} {
		t.Run(name, func(t *testing.T) { must.Eq(t, c.want, b.run(t, b.node(t), c.steps)) })
	}

	t.Run("churn and time leave nothing", func(t *testing.T) {
		must.RegexMatch(t, regexp.MustCompile(`^churned \d+, [1-9]\d*, cuda free 7900 total 8000, exit 0$`), b.run(t, b.node(t), "churn 5ms time 100000 1000 info"))
	})

	t.Run("where names the library that was opened", func(t *testing.T) {
		node := b.node(t)
		want := fmt.Sprintf("library libcuda.so, %s, %s, exit 0", filepath.Join(node.LibraryDir(), "libcuda.so"), node.Library())
		must.Eq(t, want, b.run(t, node, "library libcuda.so where cuLaunchKernel where nvmlInit_v2"))
	})

	t.Run("an old driver lacks pools and graphs", func(t *testing.T) {
		node := b.node(t)
		must.NoError(t, node.Install(simcard.OldLibrary))
		must.Eq(t, "async 2: 500, pool 2: 500, graph 2: 500, captured 2: 500, vmm 2: 0, released, via proc, cudahog: libcuda.so.1 lacks cuGetProcAddress_v2, exit 1",
			b.run(t, node, "alloc async 2MiB alloc pool 2MiB alloc graph 2MiB alloc captured 2MiB alloc vmm 2MiB release via proc info"))
	})
}
