package node

import (
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/proxy"
)

func TestSleepAsksOnlyTheNamedJobsServices(t *testing.T) {
	n := &Node{tasks: map[string]*Task{}}
	add := func(namespace, id string, sleep *proxy.Config, p phase) {
		task := new(Task)
		task.Task.Namespace, task.Task.JobID, task.Task.Job, task.Job.Sleep, task.Phase = namespace, id, "my "+id, sleep, p
		task.publish()
		n.tasks[namespace+"/"+id] = task
	}
	add("a", "llm", &proxy.Config{}, running)
	add("b", "llm", &proxy.Config{}, asleep)
	add("a", "tts", &proxy.Config{}, running)
	add("a", "old", &proxy.Config{}, ended)
	add("a", "train", nil, running)
	for job, want := range map[string]string{
		"llm": "namespaces a, b", "old": "no gpushare task", "train": "`sleep` block on this node; services that can sleep here: a/llm, a/tts, b/llm",
	} {
		_, err := n.Sleep(job)
		must.ErrorContains(t, err, want)
	}
	for _, job := range []string{"tts", "my tts", "a/tts", "b/llm"} {
		asked, err := n.Sleep(job)
		must.NoError(t, err)
		must.Len(t, 1, asked)
	}
	for key, task := range n.tasks {
		must.Eq(t, key == "a/tts" || key == "b/llm", task.sleepAsked.Load())
	}
	asked, err := n.Sleep("")
	must.NoError(t, err)
	must.Len(t, 3, asked)
}
