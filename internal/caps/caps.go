// Package caps tells a task, and the frameworks in it, the size of its share.
//
// Caps help honest programs to fit, or to fail with their own clean error. A
// task can undo all of them; the watchdog is what holds it to its share.
package caps

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"strconv"
	"strings"

	"github.com/gpushare/gpushare/internal/size"
)

// Share is what one attempt of a task was granted.
type Share struct {
	Size      size.MiB // on each card
	CardTotal size.MiB // what CUDA reports without a hard limit; the largest, if the cards differ
	CardFree  size.MiB // what is free as the task starts; the least over its cards, and 0 if unknown
	Allowance size.MiB // set aside for the CUDA context, which frameworks do not count
	Cards     []string // UUIDs; empty for a task with no card
	Attempt   int      // from 1

	Guaranteed size.MiB // the part of Size that is not borrowed; 0 for all of it
	Offer      size.MiB // for frameworks that fill all that they are offered, where that would mislead; 0 for Size
	Resumed    bool     // an earlier attempt has yielded
	Port       int      // where a service that sleeps must listen

	Limiter       bool // CUDA reports Budget as the total, all of it free at first, with or without a hard limit
	HardLimit     bool // the NVIDIA driver holds the task to Size, and CUDA reports that as the total
	Unified       bool // the card's memory is the host's, and some programs take what is free from /proc/meminfo
	FrameworkCaps bool // the job's gpu.framework_caps
}

// Apply returns the environment and arguments that the task runs with, and
// leaves its inputs as they are. env must already include the image's variables.
func Apply(env map[string]string, args []string, s Share) (map[string]string, []string) {
	facts := s.facts()
	newEnv := make(map[string]string, len(env))
	for name, value := range env {
		newEnv[name] = expand(value, facts)
	}
	var newArgs []string
	for _, arg := range args {
		newArgs = append(newArgs, expand(arg, facts))
	}

	maps.Copy(newEnv, facts)
	newEnv["CUDA_VISIBLE_DEVICES"] = ordinals(len(s.Cards))
	delete(newEnv, hookBudget)
	if !s.Resumed {
		delete(newEnv, "GPUSHARE_RESUMED")
	}
	if s.Offer > 0 {
		delete(newEnv, "XLA_PYTHON_CLIENT_PREALLOCATE")
		delete(newEnv, "TF_FORCE_GPU_ALLOW_GROWTH")
	}
	if s.Guaranteed > 0 && s.Guaranteed < s.Size {
		growOnDemand(newEnv) // also under a hard limit, or they would borrow all that they may
	}
	if s.FrameworkCaps && len(s.Cards) > 0 && !s.HardLimit {
		growOnDemand(newEnv)
	}
	if s.FrameworkCaps && s.seesWholeCard() {
		capFrameworks(newEnv, s)
		addHook(newEnv, s)
	} else if s.FrameworkCaps && s.Unified {
		capMeminfoReaders(newEnv, s)
	}
	return newEnv, newArgs
}

// seesWholeCard is true where caps are needed. Under the limiter or a hard limit the frameworks'
// own fractions are already parts of the share, and a cap would leave a quarter of a quarter.
func (s Share) seesWholeCard() bool { return len(s.Cards) > 0 && !s.Limiter && !s.HardLimit }

// Uncapped says what the caps do not hold, for the task's event. It is empty for a task that needs no caps.
func (s Share) Uncapped() string {
	const each = "Caps hold only in known frameworks, and for each process, not for their sum. "
	switch {
	case !s.seesWholeCard():
		return ""
	case !s.FrameworkCaps:
		return "Its programs see the whole card and are not capped, since gpu.framework_caps is false."
	case len(s.Cards) > 1:
		return each + "Ollama and llama.cpp lose what neighbours hold, and PyTorch before 2.10 may allocate once before its cap is set."
	case s.neighbours() > 0:
		return each + fmt.Sprintf("Ollama and llama.cpp lose what neighbours add, and are not capped if neighbours free the %s that they hold now.", s.neighbours())
	}
	return each + "Ollama and llama.cpp lose what neighbours take, and move layers to the CPU."
}

// Variables returns what needs no file in the task, for one whose environment is not known.
// Without FrameworkCaps it has no figure that a job could have chosen for itself.
func Variables(s Share) map[string]string {
	env := map[string]string{"GPUSHARE_FRAMEWORK_FRACTION": formatFraction(s.fraction())}
	if growOnDemand(env); s.FrameworkCaps {
		capFrameworks(env, s)
	}
	return env
}

// IsCap reports whether this is one of the variables that FrameworkCaps adds to those.
func IsCap(name string) bool {
	small := Share{Size: size.GiB, CardTotal: 80 * size.GiB} // a small share has them all
	_, always := Variables(small)[name]
	small.FrameworkCaps = true
	_, capped := Variables(small)[name]
	return capped && !always
}

// facts returns the variables that a job may refer to.
func (s Share) facts() map[string]string {
	memory, most, fraction := size.MiB(0), size.MiB(0), 0.0
	if len(s.Cards) > 0 {
		memory, most, fraction = cmp.Or(s.Guaranteed, s.Size), s.Size, s.fractionOf(cmp.Or(s.Offer, s.Size))
	}
	facts := map[string]string{
		"GPUSHARE_MEMORY_MIB":         strconv.FormatInt(int64(memory), 10),
		"GPUSHARE_MEMORY_MAX_MIB":     strconv.FormatInt(int64(most), 10),
		"GPUSHARE_FRAMEWORK_FRACTION": formatFraction(fraction),
		"GPUSHARE_CARDS":              strings.Join(s.Cards, ","),
		"GPUSHARE_ATTEMPT":            strconv.Itoa(s.Attempt),
	}
	if s.Resumed {
		facts["GPUSHARE_RESUMED"] = "1"
	}
	if s.Port != 0 {
		facts["GPUSHARE_PORT"] = strconv.Itoa(s.Port)
	}
	return facts
}

// leastBudget is for shares that the allowance would swallow. Many contexts
// are far smaller than the allowance, so such a task may well fit.
const leastBudget size.MiB = 128

// Budget is what a framework may allocate on each card. It is never 0, which
// CuPy and TensorFlow read as "no limit".
func (s Share) Budget() size.MiB {
	return max(s.Size-s.Allowance, min(s.Size/2, leastBudget), 1)
}

// fraction is the budget over the total that the task's CUDA reports, rounded
// down to six places.
func (s Share) fraction() float64 { return s.fractionOf(s.Size) }

func (s Share) fractionOf(offer size.MiB) float64 {
	total := s.CardTotal
	switch {
	case s.Limiter:
		total = s.Budget()
	case s.HardLimit:
		total = s.Size
	}
	s.Size = offer
	const million = 1_000_000
	return float64(s.Budget()*million/max(total, s.Budget())) / million
}

func formatFraction(f float64) string { return strconv.FormatFloat(f, 'f', -1, 64) }

// reference ends a name where a shell would.
var reference = regexp.MustCompile(`\$GPUSHARE_\w+`)

func expand(text string, facts map[string]string) string {
	return reference.ReplaceAllStringFunc(text, func(ref string) string {
		if value, known := facts[ref[1:]]; known {
			return value
		}
		return ref
	})
}

// ordinals numbers the cards from 0: only granted cards exist for the task,
// and vLLM cannot read UUIDs in CUDA_VISIBLE_DEVICES.
func ordinals(cards int) string {
	list := make([]string, cards)
	for i := range list {
		list[i] = strconv.Itoa(i)
	}
	return strings.Join(list, ",")
}
