package caps

import (
	"maps"
	"slices"
	"testing"

	"github.com/shoenig/test/must"
)

func TestWithUnifiedMemoryOnlyProgramsThatSeePastTheLimitKeepTheirCaps(t *testing.T) {
	const llama, ollama = "LLAMA_ARG_FIT_TARGET", "OLLAMA_GPU_OVERHEAD"
	capsOf := func(s Share) map[string]string {
		s.Size, s.Allowance, s.CardTotal, s.CardFree, s.Cards = 8192, 1024, 120000, 100000, []string{"GPU-a"}
		env, _ := Apply(nil, nil, s)
		maps.DeleteFunc(env, func(name, _ string) bool { return !IsCap(name) && name != hookBudget })
		return env
	}
	must.Eq(t, map[string]string{llama: "92832"}, capsOf(Share{Unified: true, FrameworkCaps: true, Limiter: true}))
	must.Eq(t, []string{llama, ollama}, slices.Sorted(maps.Keys(capsOf(Share{Unified: true, FrameworkCaps: true, HardLimit: true}))))
	must.MapEmpty(t, capsOf(Share{Unified: true, Limiter: true}))
	must.MapEmpty(t, capsOf(Share{FrameworkCaps: true, Limiter: true}))
}
