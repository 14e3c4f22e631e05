package cli

import (
	"bufio"
	"io"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/control"
)

// changingDriver has the status that its test last stored.
type changingDriver struct {
	fakeDriver
	now *atomic.Pointer[control.Status]
}

func (d changingDriver) Status() control.Status { return *d.now.Load() }

func TestSleepWaitsForEachServiceAndNamesThoseThatAreSlow(t *testing.T) {
	service := func(job string, state control.State, counts control.Service) control.Sleeper {
		return control.Sleeper{Task: control.Task{Job: job, Name: "serve", Alloc: "a1"}, State: state, Parked: state == control.Asleep, Service: counts}
	}
	first := control.Status{Services: []control.Sleeper{
		service("woken", control.Running, control.Service{}),
		service("gone\x1b", control.Running, control.Service{}),
		service("idle", control.Asleep, control.Service{}),
	}}
	driver := changingDriver{fakeDriver{status: first, calls: make(chan string, 1)}, new(atomic.Pointer[control.Status])}
	driver.now.Store(&first)
	stateDir := t.TempDir()
	server, err := control.Serve(stateDir, driver)
	must.NoError(t, err)
	defer func() { must.NoError(t, server.Close()) }()

	reader, writer := io.Pipe()
	code := make(chan int)
	go func() { code <- Run([]string{"sleep", "-all", "-state-dir", stateDir}, writer, io.Discard) }()
	lines := bufio.NewScanner(reader)
	expect := func(starts ...string) {
		for _, want := range starts {
			must.True(t, lines.Scan())
			must.StrHasPrefix(t, want, lines.Text())
		}
	}
	expect("idle/serve  a1  is asleep, parked", "Waiting for", `  gone\x1b/serve  a1`, "  woken/serve  a1")
	driver.now.Store(&control.Status{Services: []control.Sleeper{service("woken", control.Running, control.Service{AsleepSeconds: 0.1})}})
	expect(`gone\x1b/serve  a1  has ended`, "woken/serve  a1  slept, and")
	must.Zero(t, <-code)
}

func TestAWakeThatWasUnderWayIsNotTakenForASleep(t *testing.T) {
	woken := control.Sleeper{State: control.Running, Service: control.Service{Wakes: 1}}
	must.Eq(t, "", sleepOutcome(control.Sleeper{State: control.Waiting}, woken))
	must.StrContains(t, sleepOutcome(control.Sleeper{State: control.Running}, woken), "slept")
}

func TestAnEmptyJobIsNotAllAndAllMayBeNone(t *testing.T) {
	_, calls := serve(t, control.Status{})
	code, _, _ := run("sleep", "")
	must.Eq(t, exitUsage, code)
	must.Zero(t, len(calls))
	code, stdout, _ := run("sleep", "-all")
	must.Zero(t, code)
	must.StrContains(t, stdout, "No task on this node has a `sleep` block.")
}

func TestStatusSaysWhoIsParked(t *testing.T) {
	s, llm := busyNode(), control.Task{Job: "llm", Name: "serve"}
	s.Cards[0].Asleep = []control.Absent{{Task: llm}, {Task: control.Task{Job: "cold", Name: "serve"}}}
	s.Services, s.Queue[0].Parked = []control.Sleeper{{Task: llm, Parked: true}}, true
	var out screen
	printStatus(&out, s)
	v := busyCluster()
	v.Nodes[0].Queue[0].Parked = true
	v.Nodes[0].Cards[0].Holders[0].State, v.Nodes[0].Cards[0].Holders[0].Parked = control.Asleep, true
	printCluster(&out, v)
	for _, want := range []string{"(asleep, parked) llm/serve", "(asleep) cold/serve", "waited 40s, parked", "5f3a9c1e asleep, parked", "12,288 MiB, parked"} {
		must.StrContains(t, strings.Join(strings.Fields(out.String()), " "), want)
	}
}
