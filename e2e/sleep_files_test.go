package e2e

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/imagetest"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// hoarder adds its attempt's number to a file in each folder and prints the files. It removes one of the image's, and then serves.
const hoarder = `for file in /data/db /root/.cache/model /opt/installed; do printf $GPUSHARE_ATTEMPT >>$file; read text <$file; printf "$text "; done
	[ -e /opt/old ] && rm /opt/old && printf removed; echo
	` + answerAll

// answerAll is a server that needs nothing but Perl's binary.
const answerAll = `exec perl -e 'socket(S, 2, 1, 0); bind(S, pack("S n C4 x8", 2, $ENV{GPUSHARE_PORT}, 127, 0, 0, 1)); listen(S, 9);
		while (accept(C, S)) { sysread(C, $_, 4096) and syswrite(C, "HTTP/1.0 200 OK\r\n\r\n"); close C }'`

func TestWhatATaskWroteOutlastsASleepAndAYield(t *testing.T) {
	registry := imagetest.NewRegistry(t)
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	image := imageKey(registry.Push(t, "hoarder:1", shellImage(t,
		v1.Config{User: "root", Cmd: []string{"sh", "-c", hoarder}, Volumes: map[string]struct{}{"/data": {}}},
		programLayer(t, "perl", "rm"), imagetest.Layer{imagetest.Dir("root/.cache"), imagetest.File("opt/old", "")})).Ref)
	const kept = "1 1 1 removed\n12 12 12 \n"

	s := n.sleeper(rig.Job{Type: "service", Group: httpPort, Task: `user = "root"`, Config: image + gpuBlock(`memory = "1GiB"`) + "sleep {\nport = \"http\"\nafter = \"1s\"\n}"})
	n.awaitSleepOf(s)
	s.answers("/", http.StatusOK)
	s.prints("stdout", kept)

	trainer := n.submit(rig.Job{Task: `user = "root"`, Config: image + gpuBlock("memory = \"16GiB\"\npreemptible = true\npriority = 10")})
	trainer.prints("stdout", "removed")
	n.share(`memory = "16GiB"`, "use 1GiB").succeeds()
	trainer.prints("stdout", kept)
}

func TestAWakeOpensWhatAnotherTaskLeftInAlloc(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	s := n.sleeper(beforeListening(n.sleeperJob(1, `after = "1s"`), "cat /alloc/data/late"))
	n.awaitSleepOf(s)
	a := s.alloc()
	must.NoError(t, os.WriteFile(filepath.Join(a.NodeDir(), "agent/data/alloc", a.ID, "alloc/data/late"), []byte("a model\n"), 0o600))
	s.answers("/", http.StatusOK)
	s.prints("stdout", "a model")
}

func TestATaskIsHeldToItsDiskLimitOverItsWakes(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	j := beforeListening(n.sleeperJob(1, `after = "1s"`), "head -c 20M /dev/zero >/local/$GPUSHARE_ATTEMPT; [ $GPUSHARE_ATTEMPT -lt 3 ] || sleep 600")
	j.Config += `disk = "50MiB"`
	s := n.sleeper(j)
	n.awaitSleepOf(s)
	s.answers("/", http.StatusOK, "attempt 2")
	n.awaitSleepOf(s)
	s.answers("/", http.StatusServiceUnavailable, "Disk limit")
}

func TestRoutineWakesAreCountedAndAreNoEvents(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: lingering(0)})
	s := n.sleeper(n.sleeperJob(8, "")).awaitHealthy()
	for range 7 {
		s.answers("/", http.StatusOK)
		out, err := n.gpushare("sleep", s.ID)
		must.NoError(t, err, must.Sprint(out))
		n.awaitSleepOf(s)
	}
	// Its last answer there is all that the sleeping service has to show.
	s.answers("/health", http.StatusOK, s.ID+" attempt 7")

	// For a few seconds, the report can still be that of an earlier sleep.
	var counts *control.Service
	eventually(t, func() error {
		counts = s.reports(control.Asleep).Service
		return expect(counts.Requests >= 7, "the report has %+v", counts)
	})
	must.Eq(t, []int{7, 6, 0}, []int{counts.Requests, counts.Wakes, counts.FailedWakes})
	must.Positive(t, counts.LastWakeSeconds)
	must.Greater(t, counts.LastWakeSeconds, counts.WakeSeconds)
	must.Positive(t, counts.AsleepSeconds)
	must.Len(t, 1, s.alloc().Messages("Task received"))
	must.Len(t, 1, s.alloc().Messages("Asleep: the node's operator"))
	report, err := s.alloc().File(patient(t), "gpu-reports/work.txt")
	must.NoError(t, err)
	must.False(t, strings.Contains(report, "143"), must.Sprint(report))
}
