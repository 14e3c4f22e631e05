package e2e

import (
	"bytes"
	"os"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/imagetest"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

// withDocker gives a node Nomad's docker driver, and a Docker engine of its own.
func withDocker(t *testing.T, config rig.NodeConfig) rig.NodeConfig {
	t.Helper()
	if config.Docker = os.Getenv("GPUSHARE_TEST_DOCKER"); config.Docker == "" {
		testenv.Missing(t, "Debian's Docker engine, unpacked in the folder GPUSHARE_TEST_DOCKER")
	}
	return config
}

// docker runs the `docker` command against the node's engine, and returns its stdout. The input may be nil.
func (n node) docker(input []byte, args ...string) []byte {
	n.t.Helper()
	cmd, stderr := n.Docker.Command(patient(n.t), args...), new(bytes.Buffer)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(input), stderr
	out, err := cmd.Output()
	must.NoError(n.t, err, must.Sprintf("docker %q: %s", args, stderr))
	return out
}

func TestDockerRunsWhatItSavedAndLoaded(t *testing.T) {
	n := startNode(t, withDocker(t, rig.NodeConfig{Cards: oneCard}))
	ref := imagetest.NewRegistry(t).Push(t, "hello:1", scriptImage(t, "echo hello; exec sleep 1000", programLayer(t, "sleep"))).Ref
	n.docker(nil, "pull", ref)
	n.docker(nil, "tag", ref, "localhost/saved:1")
	archive := n.docker(nil, "save", "localhost/saved:1")
	n.docker(nil, "rmi", ref, "localhost/saved:1")
	n.docker(archive, "load")
	n.submit(rig.Job{Driver: "docker", Config: imageKey("localhost/saved:1") + `runtime = "nvidia"`, Task: `kill_signal = "SIGKILL"`}).prints("stdout", "hello\n")
}
