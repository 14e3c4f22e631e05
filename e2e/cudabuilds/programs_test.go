package cudabuilds

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/gguf"
)

// A program is a script that wants more than its share. It prints a line that starts with
// "chose" and says how it sized itself. If it can, it then holds its memory until the file $DONE exists.
type program func(n node, share size.MiB) string

const (
	newTorch = "torch-2.10"
	oldTorch = "torch-2.5.1"
)

// pytorch grows until it gets its own error, with these settings of its allocator.
func pytorch(environment, allocator string) program {
	return func(n node, _ size.MiB) string {
		return "PYTORCH_CUDA_ALLOC_CONF=" + allocator + " " + n.python(environment, "torch_steps.py fill await $DONE")
	}
}

func script(environment, name string) program {
	return func(n node, _ size.MiB) string { return n.python(environment, name) }
}

// model writes a Llama that is a little too large for the share, since what is left over takes real RAM.
func (n node) model(share size.MiB) string {
	const heads, layer = 64, 132 // MiB: 128 of cache, and 4 of weights
	path := filepath.Join(n.Sim.Dir(), "model.gguf")
	must.NoError(n.t, os.WriteFile(path, gguf.Llama{Layers: int(share-512) / layer, Heads: heads}.Bytes(), 0o644))
	return path
}

// sayLayers passes llama.cpp's and Ollama's line about layers on from their log.
const sayLayers = `cat local/log >&2; echo chose $(grep -o 'offloaded [0-9/]* layers' local/log | tail -1 | tr / ' ')`

func llamaCpp(n node, share size.MiB) string {
	return fmt.Sprintf(`cd /; %s -m %s -c %d > local/log 2>&1 &
		until grep -q 'server is listening' local/log; do kill -0 $! || { cat local/log; exit 1; }; sleep 0.1; done
		%s; %s; kill $!`,
		installed(n.t, "llama/bin/llama-server"), n.model(share), gguf.Context, sayLayers, n.workload("await $DONE"))
}

// ollama uses a small batch, which leaves more of the card for layers.
func ollama(environment string) program {
	return func(n node, share size.MiB) string {
		return fmt.Sprintf(`cd /; export HOME=/local PATH=%s:$PATH OLLAMA_CONTEXT_LENGTH=%d
			ollama serve > local/log 2>&1 &
			until ollama list > /dev/null 2>&1; do kill -0 $! || { cat local/log; exit 1; }; sleep 0.1; done
			printf 'FROM %s\nPARAMETER num_predict 2\nPARAMETER num_batch 32' > local/Modelfile
			ollama create model -f local/Modelfile 2> /dev/null && ollama run model hello >> local/log 2>&1 || { cat local/log; exit 1; }
			%s; %s; kill $!`,
			installed(n.t, environment+"/bin"), gguf.Context, n.model(share), sayLayers, n.workload("await $DONE"))
	}
}
