package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/example/simcard"
	view "github.com/gpushare/gpushare/internal/cluster"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// laptop is someone who is not root, and has only Nomad's address and perhaps a token.
type laptop struct {
	t              *testing.T
	address, token string
	// tls has the variables for a cluster with TLS.
	tls []string
}

func (l laptop) run(args ...string) (string, error) {
	// Nobody may be unable to reach the checkout, but can run a file that is already open.
	program, err := os.Open(filepath.Join(os.Getenv("GPUSHARE_PLUGIN_DIR"), "gpushare"))
	must.NoError(l.t, err)
	defer func() { _ = program.Close() }()
	cmd := exec.CommandContext(patient(l.t), "/proc/self/fd/3", append([]string{"status", "-cluster"}, args...)...)
	cmd.Env, cmd.ExtraFiles = append(l.tls, "NOMAD_ADDR="+l.address, "NOMAD_TOKEN="+l.token), []*os.File{program}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func (l laptop) reads(args ...string) string {
	l.t.Helper()
	out, err := l.run(args...)
	must.NoError(l.t, err, must.Sprint(out))
	return out
}

// sees waits until the text has all these parts, however it is spaced.
func (l laptop) sees(parts ...string) (text string) {
	l.t.Helper()
	eventually(l.t, func() error {
		text = l.reads()
		words := strings.Join(strings.Fields(text), " ")
		missing := slices.DeleteFunc(slices.Clone(parts), func(part string) bool { return strings.Contains(words, part) })
		return expect(len(missing) == 0, "no %q in:\n%s", missing, text)
	})
	return text
}

func (l laptop) view() (v view.View) {
	l.t.Helper()
	must.NoError(l.t, json.Unmarshal([]byte(l.reads("-json")), &v))
	return v
}

func laptopWith(t *testing.T, c *rig.Cluster, rules string) laptop {
	name := fmt.Sprint("policy", time.Now().UnixNano())
	_, err := c.API.ACLPolicies().Upsert(&api.ACLPolicy{Name: name, Rules: rules}, nil)
	must.NoError(t, err)
	token, _, err := c.API.ACLTokens().Create(&api.ACLToken{Type: "client", Policies: []string{name}}, nil)
	must.NoError(t, err)
	return laptop{t, c.Address, token.SecretID, nil}
}

func TestClusterStatusOnThreeNodesWithACLs(t *testing.T) {
	t.Parallel()
	needsAgents(t)
	// Long enough that a busy machine does not lose a healthy node, nor a frozen one before it has been looked at.
	c, err := rig.Start(patient(t), rig.Config{ACL: true, DownAfter: 45 * time.Second})
	must.NoError(t, err)
	t.Cleanup(func() { must.NoError(t, c.Close()) })
	var nodes []node
	for _, cards := range [][]simcard.Spec{twoCards, {simcard.T4}, {simcard.RTX4060}} {
		nodes = append(nodes, nodeOf(t, c, rig.NodeConfig{
			Cards: cards, DevicePlugin: true, NoTelemetry: true, Drivers: []string{"raw_exec"}, Client: "meta {\nrack = \"9\"\n}",
		}))
	}
	big, t4, small := nodes[0], nodes[1], nodes[2]
	for _, name := range []string{"vision", "hush"} {
		_, err := c.API.Namespaces().Register(&api.Namespace{Name: name}, nil)
		must.NoError(t, err)
	}
	admin := func(t *testing.T) laptop { return laptop{t, c.Address, c.Token, nil} }
	admin(t).sees("gpushare/gib: 0 of 23", "gpushare/gib: 0 of 14", "gpushare/gib: 0 of 7")

	t.Run("a fit is what Nomad would place", func(t *testing.T) { fitsAreNomads(t, admin(t), nodes) })

	submit := func(n node, namespace, name string, j rig.Job) run {
		j.Name, j.Exact, j.Job = name, true, fmt.Sprintf("namespace = %q", namespace)
		return n.submit(j)
	}
	row := func(r run) string { return fmt.Sprintf("%s:%s/work %.8s", r.Namespace, r.ID, r.alloc().ID) }
	big.gpushareSays("drain", "1")
	train := submit(big, "vision", "train", rig.Job{Steps: "use 3GiB busy 40 forever", Config: gpuBlock(`memory = "4GiB"`)})
	secret := submit(big, "hush", "secret", rig.Job{Steps: "use 9GiB forever", Config: gpuBlock(`memory = "16GiB"`)})
	big.awaitLoad(2, 0)
	waiter := submit(big, "vision", "late", rig.Job{Steps: "forever", Config: gpuBlock(`memory = "10GiB"`)})
	submit(big, "vision", "no-gpu", rig.Job{Shell: "echo ready; exec sleep 1000"}).whenRunning()
	device := submit(t4, "vision", "infer", rig.Job{Steps: "use 1GiB forever", Resources: deviceBlock("gib", 8)})
	guest := submit(t4, "hush", "secret-guest", rig.Job{Driver: "raw_exec", Shell: "exec sleep 1000", Resources: deviceBlock("gib", 2)})
	t4.awaitLoad(2, 0)
	submit(t4, "vision", "sweep", rig.Job{Count: 3, Steps: "forever", Resources: deviceBlock("gib", 8)})
	submit(t4, "hush", "secret-giant", rig.Job{Steps: "forever", Resources: deviceBlock("gib", 30)})
	stranded := submit(small, "vision", "stranded", rig.Job{Steps: "use 1GiB forever", Config: gpuBlock(`memory = "2GiB"`)})
	odd, err := small.Parse(rig.Job{Steps: "forever", Config: gpuBlock(`memory = "1GiB"`)})
	must.NoError(t, err)
	odd.ID, odd.TaskGroups[0].Tasks[0].Name = new("a?b#\x1b[2J"), "訓練 1"
	must.NoError(t, small.Run(patient(t), odd))
	trainRow, strandedRow := row(train)+" running 3,072 4,096 40%", row(stranded)

	t.Run("a management token sees all, with no telemetry", func(t *testing.T) {
		text := admin(t).sees(
			"Card 0 NVIDIA GeForce RTX 4090 pool default healthy booked 20,480 of 23,936 MiB", trainRow, row(secret)+" running 9,216 16,384",
			"Card 1 NVIDIA GeForce RTX 4090 pool default drained", "Queue: 1 waiting 1. "+row(waiter)+" 10,240 MiB other tasks hold the memory",
			"gpushare/gib: 10 of 14", row(device)+" running 1,024 8,192", "(raw_exec) "+row(guest)+" running", strandedRow+" running 1,024",
			fmt.Sprintf(`a?b#\x1b[2J/訓練 1 %.8s running`, run{c.Follow(odd), t}.alloc().ID),
			"Waiting in Nomad: 2", "vision:sweep/group 3 allocations x 8 of gpushare/gib", "Fits: The cards of "+t4.Name, "devices exhausted on 1 node",
			"Never fits: It asks for 30 of gpushare/gib, and the largest card that it may use has 14")
		must.StrNotContains(t, text, "no-gpu")
		// A client's address serves as well as a server's.
		var v view.View
		eventually(t, func() error {
			v = laptop{t, t4.Address, c.Token, nil}.view()
			return expect(!v.Partial, "the view is partial: %+v", v)
		})
		must.Len(t, 3, v.Nodes)
		must.Eq(t, big.Sim.Card(0).UUID, v.Nodes[0].Cards[0].UUID)
		must.Eq(t, 20*size.GiB, v.Nodes[0].Cards[0].Booked)
	})

	const readNodes, readJobs, readFiles = "node {\npolicy = \"read\"\n}\n", "namespace \"vision\" {\npolicy = \"read\"\n%s\n}\n", `capabilities = ["read-fs"]`
	for name, token := range map[string]struct {
		rules string
		sees  []string
	}{
		"one namespace": {readNodes + fmt.Sprintf(readJobs, readFiles), []string{
			"Only tasks in namespaces that this token may read", "booked at least 4,096 of 23,936 MiB", trainRow, "1. " + row(waiter), "Waiting in Nomad: 1", "Fits:",
		}},
		"no files": {readNodes + fmt.Sprintf(readJobs, ""), []string{
			`"read-fs"`, row(train) + " unknown - - - last event: GPU share granted", row(waiter) + " unknown - - - last event: Waiting for GPU",
			"gpushare/gib: at least 8 of 14 spare gpushare/gib-spare: ? of 14 TASK ALLOC STATE USED SHARE BUSY " + row(device),
		}},
		"no nodes": {fmt.Sprintf(readJobs, readFiles), []string{
			"may not read nodes", "Card " + big.Sim.Card(0).UUID + " TASK ALLOC STATE USED SHARE BUSY " + trainRow, "Fit unknown:",
		}},
		"only nodes": {readNodes, []string{"Tesla T4 pool default healthy booked unknown"}},
	} {
		t.Run("a token for "+name, func(t *testing.T) {
			l := laptopWith(t, c, token.rules)
			all := l.sees(append(token.sees, "partial view")...) + l.reads("-json")
			for _, hidden := range []string{"hush", "secret", secret.alloc().ID[:8], l.token} {
				must.StrNotContains(t, all, hidden)
			}
		})
	}

	t.Run("no token and a wrong one are told what to set", func(t *testing.T) {
		for token, want := range map[string]string{"": "NOMAD_TOKEN is not set", secret.alloc().ID: "does not accept NOMAD_TOKEN"} {
			out, err := laptop{t, c.Address, token, nil}.run()
			must.EqError(t, err, "exit status 1")
			must.StrContains(t, out, want)
		}
	})

	t.Run("a node hangs, dies, and is down", func(t *testing.T) {
		must.NoError(t, unix.Kill(fragileNode{node: small.in(t)}.awaitAgent(), unix.SIGSTOP))
		defer func() { _ = small.Stop(unix.SIGKILL) }() // a frozen agent could not be closed
		admin(t).sees("partial view", "ready The node did not answer within 5s", strandedRow+" unknown", trainRow)
		must.NoError(t, small.Stop(unix.SIGKILL))
		admin(t).sees("ready Nomad could not get a report from this node", strandedRow+" unknown", trainRow)
		eventually(t, func() error {
			n, err := small.Client.Node(patient(t))
			return expect(err == nil && n.Status == api.NodeStatusDown, "the node is not down (%v)", err)
		})
		submit(small.in(t), "vision", "hopeful", rig.Job{Steps: "forever", Resources: deviceBlock("gib", 1)})
		admin(t).sees("partial view", small.Name+" down Nomad has lost touch", "RTX 4060 pool default unknown", trainRow, "Closed: Only cards of "+small.Name)
	})
}

// fitsAreNomads holds each verdict against Nomad's plan for the same group on the empty cluster.
func fitsAreNomads(t *testing.T, l laptop, nodes []node) {
	where := func(attribute, operator, value string) string {
		return fmt.Sprintf("constraint {\nattribute = \"${%s}\"\noperator = %q\nvalue = %q\n}\n", attribute, operator, value)
	}
	gib := func(count int, more ...string) rig.Job { return rig.Job{Resources: deviceBlock("gib", count, more...)} }
	on := func(count int, constraint string) rig.Job {
		return rig.Job{Resources: deviceBlock("gib", count), Group: constraint}
	}
	jobs := []rig.Job{
		gib(23), gib(24), {Resources: deviceBlock("share", 1)}, {Resources: "device \"gib\" {\ncount = 20\n}"},
		{Resources: strings.Repeat(deviceBlock("gib", 20), 2)}, {Resources: strings.Repeat(deviceBlock("gib", 12), 3)},
		gib(14, deviceWhere("model", "=", "Tesla T4")), gib(15, deviceWhere("model", "=", "Tesla T4")),
		gib(8, deviceWhere("model", "regexp", "40.0$")), gib(1, deviceWhere("model", "regexp", "^H100")),
		gib(7, deviceWhere("memory", "<", "10 GiB")), gib(8, deviceWhere("memory", "<", "10 GiB")),
		gib(1, deviceWhere("memory", ">", "25 GB")), gib(1, deviceWhere("memory", ">", "25 GiB")), gib(1, deviceWhere("memory", ">", "1000")),
		gib(1, deviceWhere("compute_capability", "version", ">= 8.0")), gib(1, deviceWhere("compute_capability", "version", ">= 9.0")),
		gib(1, deviceWhere("compute_capability", ">=", "8.0")), gib(1, deviceWhere("index", "=", "1")), gib(1, deviceWhere("index", ">", "1")),
		gib(1, deviceWhere("colour", "!=", "red")), gib(1, deviceWhere("colour", "=", "red")),
		on(20, where("attr.driver.gpushare.cards", "=", "2")), on(20, where("attr.driver.gpushare.cards", "=", "1")),
		on(1, where("meta.rack", "<", "10")), on(1, where("meta.row", "=", "1")), on(1, where("meta.row", "!=", "1")),
		on(1, where("attr.driver.gpushare.pools", "set_contains_any", "class, default")), on(1, where("attr.driver.gpushare.pools", "set_contains", "class,default")),
		on(1, where("attr.nomad.version", "semver", ">= 1.0.0")), on(8, where("node.unique.name", "=", nodes[2].Name)),
		{Resources: deviceBlock("gib", 1), Driver: "docker"},
	}
	nomad := nodes[0].Cluster.API
	placed, together := map[string]bool{}, new(api.Job)
	for i, j := range jobs {
		j.Shell = "true"
		job, err := nodes[0].Parse(j)
		must.NoError(t, err)
		job.TaskGroups[0].Name = new(fmt.Sprint("case-", i))
		plan, _, err := nomad.Jobs().Plan(job, false, nil)
		must.NoError(t, err)
		placed[*job.TaskGroups[0].Name] = len(plan.FailedTGAllocs) == 0
		// More RAM than any node has keeps it blocked.
		job.TaskGroups[0].Tasks[0].Resources.MemoryMB = new(1 << 30)
		together.ID, together.Type, together.TaskGroups = job.ID, job.Type, append(together.TaskGroups, job.TaskGroups[0])
	}
	must.NoError(t, nodes[0].Cluster.Server.Run(patient(t), together))
	l.sees(fmt.Sprint("Waiting in Nomad: ", len(jobs)), "memory exhausted on")
	blocked := l.view().Blocked
	must.Len(t, len(jobs), blocked)
	for i, b := range blocked {
		must.Eq(t, map[bool]string{true: view.FitYes, false: view.FitNever}[placed[b.Group]], b.Fit, must.Sprint(jobs[i], b))
	}
	must.NoError(t, nodes[0].Cluster.Follow(together).Stop(patient(t), false))
	l.sees("Waiting in Nomad: none")
}
