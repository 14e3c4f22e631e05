package e2e

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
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

// addModelsVolume gives the node the host volume in which the examples keep their models.
func addModelsVolume(n *rig.Node, config *rig.NodeConfig) error {
	dir := filepath.Join(n.Dir, "models")
	config.Client += fmt.Sprintf("\nhost_volume \"models\" {\npath = %q\n}\n", dir)
	return errors.Join(os.Mkdir(dir, 0o777), os.Chmod(dir, 0o777))
}

// llamaServer is the real program, built for the CPU.
func llamaServer(t *testing.T) (env, server string) {
	t.Helper()
	if server = os.Getenv("GPUSHARE_TEST_LLAMA"); server == "" {
		testenv.Missing(t, "a conda environment with llama.cpp, its llama-server named in GPUSHARE_TEST_LLAMA")
	}
	return filepath.Dir(filepath.Dir(server)), server
}

// tinyModel is the file of a model that answers any prompt with these words.
func tinyModel(words string) []byte {
	return gguf.Llama{Words: strings.Fields(words), Layers: 1, Heads: 1}.Bytes()
}

// llamaVariables has sleep-llama serve a tinyModel.
func (n node) llamaVariables(words string) string {
	n.t.Helper()
	_, server := llamaServer(n.t)
	model := filepath.Join(n.Sim.Dir(), words+".gguf")
	must.NoError(n.t, os.WriteFile(model, tinyModel(words), 0o644))
	return fmt.Sprintf("server = %q\nmodel = %q\n", server, model)
}

// question asks for a streamed completion. The model is its last key, and comes after the other keys given.
func question(model, keys string) string {
	name, _ := json.Marshal(model)
	return `{"messages": [{"role": "user", "content": "Hello?"}], "stream": true, "temperature": 0, "max_tokens": 20, ` + keys + `"model": ` + string(name) + "}"
}

// chat returns the pieces of a streamed completion with spaces between them. The stream must reach its end.
func chat(ctx context.Context, url, question string) (string, error) {
	request, _ := http.NewRequestWithContext(ctx, http.MethodPost, url+"/v1/chat/completions", strings.NewReader(question))
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return "", err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		text, _ := io.ReadAll(response.Body)
		return "", fmt.Errorf("%s: %s", response.Status, text)
	}
	var pieces []string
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
	return strings.Join(pieces, " "), expect(last == "[DONE]", "the stream ended with %q", last)
}

func chatSays(t *testing.T, url, question, want string) {
	t.Helper()
	answer, err := chat(patient(t), url, question)
	must.NoError(t, err)
	must.Eq(t, want, answer)
}

func TestAStreamedCompletionWakesARealLlamaServer(t *testing.T) {
	const words = "good morning and thanks for waking me"
	env, _ := llamaServer(t)
	n := startNode(t, rig.NodeConfig{Cards: oneCard, HostPaths: []string{env}, Client: roomForExamples})
	s := n.sleepingExample("sleep-llama", n.llamaVariables(words))
	n.awaitAsleep(1)
	n.awaitDeployment(s.run, 0)
	must.Eq(t, "", s.answers("/metrics", http.StatusOK))
	must.One(t, strings.Count(s.prints("stderr", "model loaded"), "model loaded"))

	// The first wakes it, and each of the rest follows on the heels of a stream.
	for range 10 {
		chatSays(t, s.url, question("llama", ""), words)
	}
	eventually(t, func() error {
		loads := strings.Count(s.prints("stderr", "model loaded"), "model loaded")
		return expect(loads >= 2, "the model was loaded %d times", loads)
	})
	n.awaitAsleep(1)
}

func TestExampleVLLMSleepsAndWakesWithAStandIn(t *testing.T) {
	python, registry := frameworksPython(t), imagetest.NewRegistry(t)
	n := startNode(t, rig.NodeConfig{Cards: oneCard, HostPaths: []string{filepath.Dir(filepath.Dir(python))}, Client: roomForExamples, Prepare: addModelsVolume})
	vllm := n.sleepingExample("sleep-vllm", imageKey(registry.Push(t, "vllm:1", standInImage(t, python, standInVLLM)).Ref))
	n.awaitAsleep(1)
	n.awaitDeployment(vllm.run, 0)

	vllm.answers("/version", http.StatusOK)
	vllm.prints("stderr", "GET /version")
	vllm.prints("stdout", "--gpu-memory-utilization=1 ")
}
