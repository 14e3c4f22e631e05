package cudabuilds

import (
	"fmt"
	"strings"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/size"
)

const (
	// usable is the most that tasks can book of the card.
	usable size.MiB = 23936
	// allowance is the part of a share that CUDA's total leaves out.
	allowance size.MiB = 768
)

var contextSize = simcard.RTX4090.Context

// outcome is what a program made of its share.
type outcome struct {
	choice string
	// peak is the most that the task held, by the card's own count.
	peak size.MiB
}

// sizeBeside runs a program beside a neighbour that holds so much, or on an empty card. The
// program must stay within its share, never find the card full, and end well at its first attempt.
func sizeBeside(t *testing.T, held, own size.MiB, gpu string, p program) outcome {
	t.Helper()
	n := startNode(t, 0)
	if held > 0 {
		n.neighbour(held)
	}
	k := n.submit(share(own)+gpu, fmt.Sprintf("export DONE=%s\n%s", n.Sim.Signal("done"), p(n, own)))
	choice := k.says("chose")[0]
	n.awaitWatchdog()
	n.raise("done")
	must.Zero(t, reruns(k.succeeds()), must.Func(k.describe))
	must.Zero(t, n.card.FailedAllocations(), must.Func(k.describe))
	peak := n.card.MostUsed() - n.card.Unowned - held
	must.LessEq(t, own, peak, must.Func(k.describe))
	t.Logf("simulated card, a share of %v beside %v: %s, and a peak of %v", own, held, choice, peak)
	return outcome{choice, peak}
}

func TestProgramsSizeThemselvesToTheirShareWhateverANeighbourHolds(t *testing.T) {
	t.Parallel()
	const own size.MiB = 4096
	for name, c := range map[string]struct {
		program
		// spare is what the program itself leaves unused of CUDA's total, at most.
		spare size.MiB
	}{
		"PyTorch":                                {pytorch(newTorch, ""), 64},
		"PyTorch with expandable segments":       {pytorch(newTorch, "expandable_segments:True"), 64},
		"PyTorch with pools":                     {pytorch(newTorch, "backend:cudaMallocAsync"), 64},
		"PyTorch 2.5.1":                          {pytorch(oldTorch, ""), 64},
		"PyTorch 2.5.1 with expandable segments": {pytorch(oldTorch, "expandable_segments:True"), 64},
		"accelerate":                             {script(newTorch, "accelerate_map.py"), 333 + 2*256}, // 10%, room to swap a layer in, and part of a layer
		"CatBoost":                               {script(newTorch, "catboost_fit.py"), 170},           // 5%
		"CuPy":                                   {script("cupy", "cupy_fill.py"), 64},
		"llama.cpp":                              {llamaCpp, 1024 + 132}, // its margin, and a layer
		"Ollama":                                 {ollama("ollama-0.17"), 768},
		"Ollama 0.12.1":                          {ollama("ollama-0.12"), 768},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			alone, crowded := sizeBeside(t, 0, own, "", c.program), sizeBeside(t, usable-own, own, "", c.program)
			must.Eq(t, alone.choice, crowded.choice)
			if strings.HasPrefix(alone.choice, "to fill") {
				must.Eq(t, "to fill 3328 MiB free of 3328", alone.choice)
			}
			must.GreaterEq(t, own-allowance-c.spare+contextSize, min(alone.peak, crowded.peak))
		})
	}
}

func TestUnderCapsProgramsGetTheirShareBesideANeighbour(t *testing.T) {
	t.Parallel()
	const own, held size.MiB = 8192, 7400
	for name, c := range map[string]struct {
		program
		spare size.MiB
	}{
		"PyTorch":       {pytorch(newTorch, ""), 64},
		"PyTorch 2.5.1": {pytorch(oldTorch, ""), 64},
		"llama.cpp":     {llamaCpp, 768},
		"Ollama":        {ollama("ollama-0.17"), 768},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			must.GreaterEq(t, own-allowance-c.spare+contextSize, sizeBeside(t, held, own, "limiter = false", c.program).peak)
		})
	}
}
