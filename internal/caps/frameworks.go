package caps

import (
	"strconv"
	"strings"

	"github.com/gpushare/gpushare/internal/size"
)

// capFrameworks adds every framework's settings to env. Where the job has a
// setting of its own, the one that takes less memory wins.
func capFrameworks(env map[string]string, s Share) {
	capJAX(env, s)
	capCuPy(env, s)
	capOllama(env, s)
	capLlamaCpp(env, s)
}

// capMeminfoReaders keeps the caps of the programs that see past a limit, and no others, or a share would shrink twice.
// Ollama reads /proc/meminfo only if NVML gives no answer, and under the limiter NVML gives the share.
func capMeminfoReaders(env map[string]string, s Share) {
	if capLlamaCpp(env, s); !s.Limiter {
		capOllama(env, s)
	}
}

// Left alone, JAX and TensorFlow take all they may at the start, which hides
// the task's true peak and leaves nothing for its other processes.
func growOnDemand(env map[string]string) {
	setDefault(env, "XLA_PYTHON_CLIENT_PREALLOCATE", "false")
	setDefault(env, "TF_FORCE_GPU_ALLOW_GROWTH", "true")
}

// JAX has two names for its fraction and raises if both are set. Every version
// knows the old one.
func capJAX(env map[string]string, s Share) {
	const oldName, newName = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
	fraction := s.fraction()
	for _, name := range []string{oldName, newName} {
		if own, err := strconv.ParseFloat(strings.TrimSpace(env[name]), 64); err == nil && own > 0 {
			fraction = min(fraction, own)
		}
	}
	delete(env, newName)
	env[oldName] = formatFraction(fraction)
}

// CuPy's limit is bytes or a percentage of the card, and 0 means none.
func capCuPy(env map[string]string, s Share) {
	const name = "CUPY_GPU_MEMORY_LIMIT"
	limit := s.Budget().Bytes()
	number, isPercent := strings.CutSuffix(strings.TrimSpace(env[name]), "%")
	own, err := strconv.ParseFloat(number, 64)
	if isPercent {
		own *= float64(s.CardTotal.Bytes()) / 100
	}
	if err == nil && own >= 1 && own < float64(limit) {
		limit = int64(own)
	}
	env[name] = strconv.FormatInt(limit, 10)
}

// Ollama has no cap, only a margin that it leaves free, so the larger wins.
// From 0.30 this one holds only for its MLX models: llama.cpp loads the rest.
func capOllama(env map[string]string, s Share) {
	const name = "OLLAMA_GPU_OVERHEAD"
	margin := s.margin().Bytes()
	if own, err := strconv.ParseInt(strings.TrimSpace(env[name]), 10, 64); err == nil {
		margin = max(margin, own)
	}
	env[name] = strconv.FormatInt(margin, 10)
}

// llama.cpp's margin is in MiB. A job may give one for each card, of which the
// largest counts.
func capLlamaCpp(env map[string]string, s Share) {
	const name, defaultMargin = "LLAMA_ARG_FIT_TARGET", 1024
	margin := int64(s.margin())
	// Any value also stops Ollama from making room for a vision projector.
	if env[name] == "" && margin <= defaultMargin {
		return
	}
	for field := range strings.FieldsFuncSeq(env[name], func(r rune) bool { return r == ',' || r == '/' }) {
		if own, err := strconv.ParseInt(strings.TrimSpace(field), 10, 32); err == nil {
			margin = max(margin, own)
		}
	}
	env[name] = strconv.FormatInt(margin, 10)
}

// margin is what a framework must leave of the free memory, to take only its budget.
func (s Share) margin() size.MiB { return max(0, s.CardTotal-s.neighbours()-s.Budget()) }

// neighbours is the memory that the margin expects others to go on holding. Too large a
// figure can get the task stopped, while too small a one only moves layers to the CPU.
func (s Share) neighbours() size.MiB {
	// One margin serves all cards and must hold on the emptiest, whose free memory is not known.
	if s.CardFree == 0 || len(s.Cards) > 1 {
		return 0
	}
	// Whoever holds a part of the share itself is about to give it back.
	return max(0, s.CardTotal-max(s.CardFree, s.Size))
}

func setDefault(env map[string]string, name, value string) {
	if env[name] == "" {
		env[name] = value
	}
}
