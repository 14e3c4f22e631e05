package caps

import (
	"maps"
	"strconv"
	"testing"

	"github.com/shoenig/test/must"
	"pgregory.net/rapid"

	"github.com/gpushare/gpushare/internal/size"
)

type vars = map[string]string

// quarter is a quarter of two RTX 4090s: 5,629 MiB each for a framework.
func quarter() Share {
	return Share{
		Size: 6141, CardTotal: 24564, Allowance: 512,
		Cards: []string{"GPU-a", "GPU-b"}, Attempt: 2, FrameworkCaps: true,
	}
}

func TestEveryFrameworkIsToldTheShareLessTheAllowance(t *testing.T) {
	env, _ := Apply(nil, nil, quarter())
	must.Eq(t, vars{
		"GPUSHARE_MEMORY_MIB":            "6141",
		"GPUSHARE_MEMORY_MAX_MIB":        "6141",
		"GPUSHARE_FRAMEWORK_FRACTION":    "0.229156",
		"GPUSHARE_CARDS":                 "GPU-a,GPU-b",
		"GPUSHARE_ATTEMPT":               "2",
		"GPUSHARE_CAP_MIB":               "5629",
		"CUDA_VISIBLE_DEVICES":           "0,1",
		"PYTHONPATH":                     HookDir,
		"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.229156",
		"XLA_PYTHON_CLIENT_PREALLOCATE":  "false",
		"TF_FORCE_GPU_ALLOW_GROWTH":      "true",
		"CUPY_GPU_MEMORY_LIMIT":          strconv.Itoa(5629 << 20),
		"OLLAMA_GPU_OVERHEAD":            strconv.Itoa((24564 - 5629) << 20),
		"LLAMA_ARG_FIT_TARGET":           "18935",
	}, env)
}

func TestWithoutCapsOnlyTheFactsAreSetAndForgeriesAreOverwritten(t *testing.T) {
	for name, tc := range map[string]struct {
		change                           func(*Share)
		memory, fraction, cards, visible string
	}{
		"hard limit": {func(s *Share) { s.HardLimit = true }, "6141", "0.916625", "GPU-a,GPU-b", "0,1"},
		"caps off":   {func(s *Share) { s.FrameworkCaps = false }, "6141", "0.229156", "GPU-a,GPU-b", "0,1"},
		"no card":    {func(s *Share) { s.Cards = nil }, "0", "0", "", ""},
		"zero share": {func(s *Share) { *s = Share{Attempt: 2} }, "0", "0", "", ""},
	} {
		t.Run(name, func(t *testing.T) {
			share := quarter()
			tc.change(&share)
			env, _ := Apply(vars{
				"GPUSHARE_MEMORY_MIB": "99999", "GPUSHARE_FRAMEWORK_FRACTION": "1", "GPUSHARE_CARDS": "GPU-z",
				"GPUSHARE_ATTEMPT": "9", "GPUSHARE_RESUMED": "1", "GPUSHARE_CAP_MIB": "99999", "CUDA_VISIBLE_DEVICES": "3",
				"XLA_CLIENT_MEM_FRACTION": ".9",
			}, nil, share)
			must.Eq(t, vars{
				"GPUSHARE_MEMORY_MIB": tc.memory, "GPUSHARE_MEMORY_MAX_MIB": tc.memory, "GPUSHARE_FRAMEWORK_FRACTION": tc.fraction, "GPUSHARE_CARDS": tc.cards,
				"GPUSHARE_ATTEMPT": "2", "CUDA_VISIBLE_DEVICES": tc.visible,
				"XLA_CLIENT_MEM_FRACTION": ".9",
			}, env)
		})
	}
}

func TestUnderTheLimiterNoCapCountsTheShareTwice(t *testing.T) {
	for name, tc := range map[string]struct {
		change   func(*Share)
		fraction string
		grows    bool
	}{
		"a plain share":      {func(*Share) {}, "1", true},
		"caps off":           {func(s *Share) { s.FrameworkCaps = false }, "1", false},
		"a hard limit too":   {func(s *Share) { s.HardLimit = true }, "1", false},
		"a borrower":         {func(s *Share) { s.FrameworkCaps, s.Guaranteed = false, 2048 }, "1", true},
		"a smaller offer":    {func(s *Share) { s.Size, s.Offer = 8704, 2560 }, "0.25", true},
		"an offer too large": {func(s *Share) { s.Offer = 8192 }, "1", true},
	} {
		t.Run(name, func(t *testing.T) {
			share := quarter()
			share.Limiter = true
			tc.change(&share)
			env, _ := Apply(vars{"XLA_CLIENT_MEM_FRACTION": ".9", hookBudget: "1"}, nil, share)
			must.Eq(t, tc.fraction, env["GPUSHARE_FRAMEWORK_FRACTION"])
			must.Eq(t, ".9", env["XLA_CLIENT_MEM_FRACTION"])
			must.Eq(t, tc.grows, env["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false")
			must.Eq(t, tc.grows, env["TF_FORCE_GPU_ALLOW_GROWTH"] == "true")
			for name := range env {
				must.False(t, IsCap(name) || name == "PYTHONPATH" || name == hookBudget, must.Sprint(name))
			}
			must.Eq(t, "", share.Uncapped())
		})
	}
}

func TestTheSettingThatTakesLessMemoryWins(t *testing.T) {
	const jax, cupy, ollama = "XLA_PYTHON_CLIENT_MEM_FRACTION", "CUPY_GPU_MEMORY_LIMIT", "OLLAMA_GPU_OVERHEAD"
	const llama = "LLAMA_ARG_FIT_TARGET"
	ours, _ := Apply(nil, nil, quarter())
	for _, tc := range []struct{ name, own, want string }{
		{jax, ".10", "0.1"},
		{jax, "0.9", ours[jax]},
		{jax, "0", ours[jax]},
		{jax, "NaN", ours[jax]},
		{jax, "half", ours[jax]},
		{cupy, "1073741824", "1073741824"},
		{cupy, "12.5%", strconv.Itoa(24564 << 20 / 8)},
		{cupy, "50%", ours[cupy]},
		{cupy, "0", ours[cupy]},
		{cupy, "-1", ours[cupy]},
		{cupy, "1e99", ours[cupy]},
		{ollama, "24000000000", "24000000000"},
		{ollama, "1000", ours[ollama]},
		{llama, "20000", "20000"},
		{llama, "512", ours[llama]},
		{llama, "512, 21000", "21000"},
		{llama, "22000/512", "22000"},
		{llama, "-1", ours[llama]},
		{llama, "lots", ours[llama]},
		{"XLA_PYTHON_CLIENT_PREALLOCATE", "true", "true"},
		{"TF_FORCE_GPU_ALLOW_GROWTH", "false", "false"},
		{"PYTHONPATH", "local/lib:/opt/lib", HookDir + ":local/lib:/opt/lib"},
		{"PYTHONPATH", "", HookDir},
	} {
		env, _ := Apply(vars{tc.name: tc.own}, nil, quarter())
		must.Eq(t, tc.want, env[tc.name], must.Sprintf("%s=%s", tc.name, tc.own))
	}
}

func TestTheMarginLeavesTheBudgetOfWhatIsFreeAndTheEventSaysWhatCanChange(t *testing.T) {
	const budget = 8192 - 512
	for name, tc := range map[string]struct {
		free   size.MiB
		cards  []string
		margin int
		says   string
	}{
		"an empty card":              {24564, []string{"GPU-a"}, 24564 - budget, "move layers to the CPU"},
		"a neighbour":                {24564 - 7400, []string{"GPU-a"}, 24564 - 7400 - budget, "not capped if neighbours free the 7,400 MiB"},
		"no reading":                 {0, []string{"GPU-a"}, 24564 - budget, "move layers to the CPU"},
		"a share that is not free":   {1000, []string{"GPU-a"}, 512, "free the 16,372 MiB"},
		"one of two cards is in use": {24564 - 7400, []string{"GPU-a", "GPU-b"}, 24564 - budget, "lose what neighbours hold"},
	} {
		t.Run(name, func(t *testing.T) {
			share := quarter()
			share.Size, share.CardFree, share.Cards = 8192, tc.free, tc.cards
			env, _ := Apply(vars{"LLAMA_ARG_FIT_TARGET": "0"}, nil, share)
			must.Eq(t, strconv.Itoa(tc.margin), env["LLAMA_ARG_FIT_TARGET"])
			must.Eq(t, strconv.Itoa(tc.margin<<20), env["OLLAMA_GPU_OVERHEAD"])
			must.StrContains(t, share.Uncapped(), tc.says)
			share.FrameworkCaps = false
			must.StrContains(t, share.Uncapped(), "are not capped, since gpu.framework_caps is false")
		})
	}
}

func TestLlamaCppKeepsItsDefaultMarginWhereThatIsLarger(t *testing.T) {
	whole := quarter()
	whole.Size = whole.CardTotal - 256
	env, _ := Apply(nil, nil, whole)
	must.MapNotContainsKey(t, env, "LLAMA_ARG_FIT_TARGET")
	env, _ = Apply(vars{"LLAMA_ARG_FIT_TARGET": "0"}, nil, whole)
	must.Eq(t, "768", env["LLAMA_ARG_FIT_TARGET"])
}

func TestJAXNeverSeesBothOfItsNames(t *testing.T) {
	env, _ := Apply(vars{"XLA_CLIENT_MEM_FRACTION": "0.1"}, nil, quarter())
	must.Eq(t, "0.1", env["XLA_PYTHON_CLIENT_MEM_FRACTION"])
	must.MapNotContainsKey(t, env, "XLA_CLIENT_MEM_FRACTION")
}

func TestOnlyKnownNamesExpand(t *testing.T) {
	for text, want := range map[string]string{
		"--gpu-memory-utilization=$GPUSHARE_FRAMEWORK_FRACTION":  "--gpu-memory-utilization=0.229156",
		"$GPUSHARE_CARDS/$GPUSHARE_ATTEMPT$GPUSHARE_ATTEMPT.log": "GPU-a,GPU-b/22.log",
		"$GPUSHARE_MEMORY_MIB MiB":                               "6141 MiB",

		"$GPUSHARE_ATTEMPTS $GPUSHARE_ ${GPUSHARE_CARDS}": "$GPUSHARE_ATTEMPTS $GPUSHARE_ ${GPUSHARE_CARDS}",
		"$HOME $$ $1 GPUSHARE_CARDS \xff$":                "$HOME $$ $1 GPUSHARE_CARDS \xff$",
	} {
		env, args := Apply(vars{"V": text, "GPUSHARE_MEMORY_MIB": "99999"}, []string{text}, quarter())
		must.Eq(t, want, env["V"])
		must.Eq(t, []string{want}, args)
	}
}

func TestAnExpandedValueCountsAsTheJobsOwn(t *testing.T) {
	env, _ := Apply(vars{"CUPY_GPU_MEMORY_LIMIT": "$GPUSHARE_MEMORY_MIB"}, nil, quarter())
	must.Eq(t, "6141", env["CUPY_GPU_MEMORY_LIMIT"])
}

func TestApplyLeavesItsInputsForTheNextAttempt(t *testing.T) {
	env, args := vars{"RUN": "$GPUSHARE_ATTEMPT", "XLA_CLIENT_MEM_FRACTION": ".1"}, []string{"$GPUSHARE_ATTEMPT"}
	before := maps.Clone(env)
	Apply(env, args, quarter())
	must.Eq(t, before, env)
	must.Eq(t, []string{"$GPUSHARE_ATTEMPT"}, args)
}

func TestATinyShareStillGetsABudget(t *testing.T) {
	for share, want := range map[size.MiB]size.MiB{1: 1, 100: 50, 512: 128, 513: 128, 641: 129} {
		must.Eq(t, want, Share{Size: share, Allowance: 512}.Budget())
	}
}

func TestTheFractionIsAboveZeroAndWithinTheShare(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := quarter()
		s.CardTotal = size.MiB(rapid.IntRange(1, 300_000).Draw(t, "total"))
		s.Size = size.MiB(rapid.IntRange(1, int(s.CardTotal)).Draw(t, "size"))
		s.Allowance = size.MiB(rapid.IntRange(0, 4096).Draw(t, "allowance"))
		s.HardLimit = rapid.Bool().Draw(t, "hard limit")
		total := s.CardTotal
		if s.HardLimit {
			total = s.Size
		}

		env, _ := Apply(nil, nil, s)
		fraction, err := strconv.ParseFloat(env["GPUSHARE_FRAMEWORK_FRACTION"], 64)
		must.NoError(t, err)
		must.Positive(t, fraction)
		must.LessEq(t, float64(s.Size)/float64(total), fraction)

		larger := s
		larger.Size++
		must.GreaterEq(t, s.Budget(), larger.Budget())
	})
}
