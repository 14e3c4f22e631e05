package e2e

import (
	"bufio"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/gguf"
	"github.com/gpushare/gpushare/internal/testbed/imagetest"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

// The examples ask for more RAM than they use, and than a small machine has.
const roomForExamples = "memory_total_mb = 65536"

// sleepingExample submits a job of example/jobs that sleeps after a second.
func (n node) sleepingExample(name, variables string) sleeper {
	n.t.Helper()
	r := n.example(name, variables+"\nafter = \"1s\"")
	a, err := r.alloc().Full(patient(n.t))
	must.NoError(n.t, err)
	return sleeper{r, "http://" + allocatedAddress(a)}
}

// chat returns the pieces of a streamed completion, which must reach its end.
func (s sleeper) chat() (pieces []string) {
	s.t.Helper()
	request, _ := http.NewRequestWithContext(patient(s.t), http.MethodPost, s.url+"/v1/chat/completions",
		strings.NewReader(`{"messages": [{"role": "user", "content": "Hello?"}], "stream": true, "temperature": 0, "max_tokens": 20}`))
	response, err := http.DefaultClient.Do(request)
	must.NoError(s.t, err)
	defer func() { _ = response.Body.Close() }()
	must.Eq(s.t, http.StatusOK, response.StatusCode)
	var last string
	for lines := bufio.NewScanner(response.Body); lines.Scan(); {
		data, isEvent := strings.CutPrefix(lines.Text(), "data: ")
		if !isEvent {
			continue
		}
		var event struct {
			Choices []struct{ Delta struct{ Content string } }
		}
		if last = data; json.Unmarshal([]byte(data), &event) == nil && len(event.Choices) > 0 && event.Choices[0].Delta.Content != "" {
			pieces = append(pieces, strings.TrimSpace(event.Choices[0].Delta.Content))
		}
	}
	must.Eq(s.t, "[DONE]", last)
	return pieces
}

func TestAStreamedCompletionWakesARealLlamaServer(t *testing.T) {
	server := os.Getenv("GPUSHARE_TEST_LLAMA")
	if server == "" {
		testenv.Missing(t, "a conda environment with llama.cpp, its llama-server named in GPUSHARE_TEST_LLAMA")
	}
	n := startNode(t, rig.NodeConfig{Cards: oneCard, HostPaths: []string{filepath.Dir(filepath.Dir(server))}, Client: roomForExamples})
	words, model := strings.Fields("good morning and thanks for waking me"), filepath.Join(n.Sim.Dir(), "tiny.gguf")
	must.NoError(t, os.WriteFile(model, gguf.Llama{Words: words, Layers: 1, Heads: 1}.Bytes(), 0o644))

	s := n.sleepingExample("sleep-llama", fmt.Sprintf("server = %q\nmodel = %q", server, model))
	n.awaitAsleep(1)
	n.awaitDeployment(s.run, 0)
	must.Eq(t, "", s.answers("/metrics", http.StatusOK))
	must.One(t, strings.Count(s.prints("stderr", "model loaded"), "model loaded"))

	// The first wakes it, and each of the rest follows on the heels of a stream.
	for range 10 {
		must.Eq(t, words, s.chat())
	}
	eventually(t, func() error {
		loads := strings.Count(s.prints("stderr", "model loaded"), "model loaded")
		return expect(loads >= 2, "the model was loaded %d times", loads)
	})
	n.awaitAsleep(1)
}

// standInOllama answers every request with its arguments and its attempt.
const standInOllama = `
import http.server, os, sys
host, port = os.environ["OLLAMA_HOST"].split(":")
os.makedirs(os.environ["OLLAMA_MODELS"], exist_ok=True)
class Answer(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{sys.argv[1:]} {os.environ['GPUSHARE_ATTEMPT']}".encode())
http.server.HTTPServer((host, int(port)), Answer).serve_forever()
`

func TestTheOllamaAndVLLMExamplesSleepAndWakeWithStandIns(t *testing.T) {
	python, registry := frameworksPython(t), imagetest.NewRegistry(t)
	n := startNode(t, rig.NodeConfig{Cards: oneCard, HostPaths: []string{filepath.Dir(filepath.Dir(python))}, Client: roomForExamples})
	ollama := n.sleepingExample("sleep-ollama", imageKey(registry.Push(t, "ollama:1", standInImage(t, python, standInOllama)).Ref))
	vllm := n.sleepingExample("sleep-vllm", imageKey(registry.Push(t, "vllm:1", standInImage(t, python, standInVLLM)).Ref))
	n.awaitAsleep(2)
	n.awaitDeployment(ollama.run, 0)
	n.awaitDeployment(vllm.run, 0)

	ollama.answers("/api/tags", http.StatusOK, "['serve'] 2")
	vllm.answers("/v1/models", http.StatusOK)
	vllm.prints("stderr", "GET /v1/models")
	vllm.prints("stdout", "--gpu-memory-utilization=1 ")
}
