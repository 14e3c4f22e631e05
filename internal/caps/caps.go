// Package caps tells a task, and the frameworks in it, the size of its share.
//
// Caps help honest programs to fit, or to fail with their own clean error. A
// task can undo all of them; the watchdog is what holds it to its share.
package caps

import (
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
	Allowance size.MiB // set aside for the CUDA context, which frameworks do not count
	Cards     []string // UUIDs; empty for a task with no card
	Attempt   int      // from 1

	HardLimit     bool // the NVIDIA driver holds the task to Size, and CUDA reports that as the total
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
	// Under a hard limit the frameworks' own fractions are already parts of the
	// share, and scaling them again would leave a quarter of a quarter.
	if s.FrameworkCaps && len(s.Cards) > 0 && !s.HardLimit {
		capFrameworks(newEnv, s)
	}
	return newEnv, newArgs
}

// facts returns the variables that a job may refer to.
func (s Share) facts() map[string]string {
	memory, fraction := size.MiB(0), 0.0
	if len(s.Cards) > 0 {
		memory, fraction = s.Size, s.fraction()
	}
	return map[string]string{
		"GPUSHARE_MEMORY_MIB":         strconv.FormatInt(int64(memory), 10),
		"GPUSHARE_FRAMEWORK_FRACTION": formatFraction(fraction),
		"GPUSHARE_CARDS":              strings.Join(s.Cards, ","),
		"GPUSHARE_ATTEMPT":            strconv.Itoa(s.Attempt),
	}
}

// leastBudget is for shares that the allowance would swallow. Many contexts
// are far smaller than the allowance, so such a task may well fit.
const leastBudget size.MiB = 128

// budget is what a framework may allocate on each card. It is never 0, which
// CuPy and TensorFlow read as "no limit".
func (s Share) budget() size.MiB {
	return max(s.Size-s.Allowance, min(s.Size/2, leastBudget), 1)
}

// fraction is the budget over the total that the task's CUDA reports, rounded
// down to six places.
func (s Share) fraction() float64 {
	total := s.CardTotal
	if s.HardLimit {
		total = s.Size
	}
	const million = 1_000_000
	return float64(s.budget()*million/max(total, s.budget())) / million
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
