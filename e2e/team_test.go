package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// team is a cluster with ACLs and mutual TLS, as a group of people would have it.
type team struct {
	*rig.Cluster
	nodes []node
	// bin holds copies of gpushare and nomad, as a user may be unable to reach the checkout.
	bin string
}

// startTeam makes the test parallel, and returns once every node takes tasks.
func startTeam(t *testing.T, nodes ...rig.NodeConfig) team {
	t.Helper()
	return startTeamThatGivesUp(t, 0, nodes...)
}

// startTeamThatGivesUp has servers that take a silent node for lost after about this long. With 0 they wait an hour.
func startTeamThatGivesUp(t *testing.T, downAfter time.Duration, nodes ...rig.NodeConfig) team {
	t.Helper()
	t.Parallel()
	needsAgents(t)
	c, err := rig.Start(patient(t), rig.Config{ACL: true, TLS: true, DownAfter: downAfter})
	must.NoError(t, err)
	t.Cleanup(func() { must.NoError(t, c.Close()) })
	m := team{Cluster: c, bin: filepath.Join(c.Dir, "bin")}
	must.NoError(t, exec.Command("install", "-D", "-t", m.bin, filepath.Join(c.PluginDir, "gpushare"), c.Nomad).Run())
	for _, config := range nodes {
		m.nodes = append(m.nodes, nodeOf(t, c, config))
	}
	for i, n := range m.nodes {
		must.NoError(t, n.WaitDriver(patient(t), "gpushare"))
		if nodes[i].DevicePlugin {
			must.NoError(t, n.WaitDevices(patient(t), len(nodes[i].Cards)))
		}
	}
	return m
}

// member has no root, and a token for one namespace that may not read nodes.
type member struct {
	t         *testing.T
	namespace string
	env       []string
	// home is the member's own folder, in which commands start.
	home string
	bin  string
}

const nobody = 65534

// member makes the namespace too. Rules are more lines for the token's policy.
func (m team) member(t *testing.T, namespace string, rules ...string) member {
	t.Helper()
	_, err := m.API.Namespaces().Register(&api.Namespace{Name: namespace}, nil)
	must.NoError(t, err)
	policy := fmt.Sprintf("namespace %q {\npolicy = \"write\"\n}\n%s", namespace, strings.Join(rules, "\n"))
	token := laptopWith(t, m.Cluster, policy).token
	home, err := os.MkdirTemp(m.Dir, "home-")
	must.NoError(t, err)
	must.NoError(t, os.Chown(home, nobody, nobody))
	env := append(m.Env(), "NOMAD_TOKEN="+token, "NOMAD_NAMESPACE="+namespace, "HOME="+home, "PATH="+m.bin+":/usr/bin:/bin")
	return member{t, namespace, env, home, m.bin}
}

// in returns the member for use in a subtest.
func (m member) in(t *testing.T) member {
	m.t = t
	return m
}

// command is gpushare's command line, not yet started.
func (m member) command(args ...string) *exec.Cmd {
	cmd := exec.CommandContext(patient(m.t), filepath.Join(m.bin, "gpushare"), args...)
	cmd.Env, cmd.Dir = m.env, m.home
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	return cmd
}

// outcome is how a command ended.
type outcome struct {
	stdout, stderr string
	code           int
}

func (m member) gpushare(args ...string) outcome {
	m.t.Helper()
	return m.finish(m.command(args...))
}

func (m member) nomad(args ...string) outcome {
	m.t.Helper()
	cmd := m.command(args...)
	cmd.Path = filepath.Join(m.bin, "nomad")
	return m.finish(cmd)
}

func (m member) finish(cmd *exec.Cmd) outcome {
	m.t.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		must.NoError(m.t, err)
	}
	return outcome{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}
