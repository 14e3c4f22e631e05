package simcard

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/shoenig/test/must"
	"github.com/shoenig/test/wait"

	"github.com/gpushare/gpushare/example/cudahog"
)

var roundCard = Spec{Model: "round", Total: 8000, Context: 100, Linger: time.Hour}

func onCard(card *Card, program, args string) *exec.Cmd {
	cmd := exec.Command(program, strings.Fields(args)...)
	cmd.Env = card.Env()
	return cmd
}

func TestTheRulesOfLibcuda(t *testing.T) {
	program := filepath.Join(t.TempDir(), "rules")
	succeed(t, exec.Command("cc", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", "-o", program, "testdata/rules.c", "-ldl", "-pthread"))
	for rule, fault := range map[string]Fault{
		"pages": 0, "contexts": 0, "virtual_memory": 0, "pools": 0, "graphs": 0, "capture": 0, "lookup": 0, "private_lookup": PrivateEntryPoints,
	} {
		t.Run(rule, func(t *testing.T) {
			card := newNode(t, roundCard).Card(0)
			card.Set(fault)
			must.Eq(t, "", succeed(t, onCard(card, program, rule)))
		})
	}
}

func TestLibcudaSharesTheCard(t *testing.T) {
	hog, err := cudahog.Build(t.TempDir())
	must.NoError(t, err)

	t.Run("with the workload, and lingers only after death", func(t *testing.T) {
		card := newNode(t, T4, roundCard).Card(1)
		start(t, card.Command("use", "3000MiB", "forever"))
		awaitUsed(t, card, 3000)
		must.Eq(t, "plain 5000: 2\nplain 4000: 0\nreleased\nplain 1000: 0\n",
			succeed(t, onCard(card, hog, "alloc plain 5000MiB need plain 4000MiB release need plain 1000MiB")))
		awaitUsed(t, card, 4100)
		must.Eq(t, 7100, card.MostUsed())
		must.Eq(t, 2, card.MostProcesses())
	})

	for fault, code := range map[Fault]string{Lost: "719", Prohibited: "46"} {
		t.Run("unless a fault gives error "+code, func(t *testing.T) {
			card := newNode(t, roundCard).Card(0)
			card.Set(fault)
			must.Eq(t, "plain 1: "+code+"\n", succeed(t, onCard(card, hog, "alloc plain 1MiB")))
		})
	}

	t.Run("once allocations no longer hang", func(t *testing.T) {
		card := newNode(t, roundCard).Card(0)
		card.Set(AllocationsHang)
		start(t, onCard(card, hog, "need plain 1000MiB forever"))
		must.Wait(t, wait.InitialSuccess(wait.Timeout(time.Minute), wait.Gap(5*time.Millisecond), wait.BoolFunc(func() bool { return card.Calls().Hanging == 1 })))
		must.Zero(t, card.MostUsed())
		card.Clear(AllocationsHang)
		awaitUsed(t, card, 1100)
	})
}
