package e2e

import (
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/usage"
)

func (n node) usage(args ...string) (report usage.Report) {
	n.t.Helper()
	out := n.gpushareSays(append([]string{"usage", "-json"}, args...)...)
	must.NoError(n.t, json.Unmarshal([]byte(out), &report))
	return report
}

// awaitUsage waits until the job's figures satisfy ok.
func (n node) awaitUsage(r run, ok func(usage.Figures) bool) (figures usage.Figures) {
	n.t.Helper()
	eventually(n.t, func() error {
		rows := n.usage().Rows
		i := slices.IndexFunc(rows, func(row usage.Row) bool { return row.Job == r.ID })
		if i >= 0 {
			figures = rows[i].Figures
		}
		return expect(i >= 0 && ok(figures), "the usage of %s is %+v", r.ID, figures)
	})
	return figures
}

type outcomes = map[string]int

func (n node) awaitOutcomes(r run, want outcomes) usage.Figures {
	n.t.Helper()
	return n.awaitUsage(r, func(f usage.Figures) bool { return maps.Equal(f.Outcomes, want) })
}

// hasUsed is true once a job has held this much for two seconds.
func hasUsed(gib float64) func(usage.Figures) bool {
	return func(f usage.Figures) bool { return f.Used != nil && *f.Used > gib*2/3600 }
}

func (n node) awaitNote(part string, present bool) {
	n.t.Helper()
	n.awaitStatus(func(s control.Status) bool { return strings.Contains(strings.Join(s.Notes, "\n"), part) == present })
}

func TestUsageOutlivesPurgesAndRestarts(t *testing.T) {
	n := startFragileNodeWith(t, rig.NodeConfig{Cards: oneCard, Plugin: `usage_retention = "30d"`}, linkProgram)
	began := time.Now()
	roomy := n.share(`memory = "20GiB"`, "use 2GiB await "+n.signal("end"))
	n.awaitUsage(roomy, hasUsed(2))
	impatient := n.share(`max_wait = "1s"`, "use 1GiB")
	impatient.fails()
	n.raise("end")
	roomy.succeeds()
	took := time.Since(began)

	hog, cardless := n.share("", "use 12GiB forever"), n.submit(rig.Job{Shell: "true", Config: gpuBlock("count = 0")})
	hog.fails("GPU share exceeded")
	cardless.succeeds()
	parent := n.submit(rig.Job{Job: "parameterized {}", Shell: "exit 3", Config: gpuBlock(""), Restart: "attempts = 1\ndelay = \"0s\"\nmode = \"fail\""})
	for range 2 {
		n.dispatch(parent, nil).fails()
	}
	n.leavesNothing()

	before := n.usage()
	must.Len(t, 4, before.Rows, must.Sprintf("%+v", before.Rows))
	n.awaitOutcomes(hog, outcomes{"share_exceeded": 1})
	n.awaitOutcomes(parent, outcomes{"failed": 4})
	must.GreaterEq(t, 1, n.awaitOutcomes(impatient, outcomes{"waited_too_long": 1}).Waited)
	f := n.awaitOutcomes(roomy, outcomes{"succeeded": 1})
	must.Eq(t, 2*size.GiB, *f.Peak)
	must.Between(t, 20*3.0/3600, f.Booked, 20*took.Hours())
	must.Between(t, 2*2.5/3600, *f.Used, f.Booked/10*1.01)

	unchanged := func() {
		t.Helper()
		after := n.usage().Total
		must.Eq(t, before.Total.Outcomes, after.Outcomes)
		must.InDelta(t, before.Total.Booked, after.Booked, 1e-6)
		must.InDelta(t, *before.Total.Used, *after.Used, 1e-6)
	}
	n.killDriver(func() {})
	unchanged()
	n.stopAgent(unchanged)
	unchanged()

	table := n.gpushareSays("usage", "-by", "card", "-since", "1000d")
	containsAll(t, table, "usage_retention", "  0  GPU-", "(no card)", roomy.ID+"/work books 20,480 MiB and peaked at 2,048 MiB", `memory = "2.75GiB"`)
	// The advice holds when it is followed.
	n.share(before.Advice[0].Write, "use 2GiB").succeeds()
}

func TestUsageCountsWhatTheGuardSawAndWhatARebootCutShort(t *testing.T) {
	n := startFragileNode(t, oneCard)
	brief, service := n.share("", "use 1GiB await "+n.signal("end")), n.share("", "use 3GiB forever")
	n.awaitUsage(brief, hasUsed(1))
	n.awaitUsage(service, hasUsed(3))
	n.stopAgent(func() {
		n.awaitProcesses(sandbox.GuardName, 1)
		n.raise("end")
		n.awaitOutcomes(brief, outcomes{"succeeded": 1})
	})
	brief.succeeds()
	n.awaitOutcomes(brief, outcomes{"succeeded": 1})

	// Most of its use so far was before this driver's time.
	before := n.awaitUsage(service, func(f usage.Figures) bool { return f.Used != nil && *f.Used > f.Booked/3 })
	must.Eq(t, outcomes{"running": 1}, before.Outcomes)
	eventually(t, func() error {
		written, err := usage.Read(n.StateDir, usage.Query{Since: time.Hour, By: "job"})
		must.NoError(t, err)
		return expect(written.Rows[0].Job == service.ID && written.Rows[0].Booked >= before.Booked, "the store has %+v", written.Rows)
	})
	n.reboot(func() {})
	after := n.awaitOutcomes(service, outcomes{"lost": 1, "running": 1})
	must.Greater(t, before.Booked, after.Booked)
	service.stop()
	n.awaitOutcomes(service, outcomes{"lost": 1, "stopped": 1})
}

func TestUsageOutlastsAFullDiskAndADamagedStore(t *testing.T) {
	n := startFragileNode(t, oneCard)
	first := n.share("", "use 1GiB await "+n.signal("end"))
	n.awaitUsage(first, hasUsed(1))
	free := n.fillDisk()
	n.killDriver(func() {})
	n.awaitNote("usage waits in memory", true)
	n.raise("end")
	first.succeeds()
	n.awaitOutcomes(first, outcomes{"succeeded": 1})
	free()
	n.awaitNote("usage waits in memory", false)

	n.stopAgent(func() {
		n.awaitOutcomes(first, outcomes{"succeeded": 1})
		must.NoError(t, os.WriteFile(filepath.Join(n.StateDir, "usage", "runs.db"), []byte("damaged"), 0o600))
	})
	n.awaitNote("runs.db.damaged", true)
	second := n.share("", "use 1GiB")
	second.succeeds()
	n.awaitOutcomes(second, outcomes{"succeeded": 1})
}

func TestUsageCountsTasksOfOtherDrivers(t *testing.T) {
	n := startMixedNode(t, oneCard, "")
	j := n.guestJob("raw_exec", 8, "use 2GiB await "+n.signal("end"))
	j.Job = "parameterized {}"
	parent := n.submit(j)
	n.dispatch(parent, nil)
	must.Eq(t, outcomes{"running": 1}, n.awaitUsage(parent, hasUsed(2)).Outcomes)
	fragileNode{node: n.node}.stopAgent(func() {
		n.raise("end")
		n.awaitOutcomes(parent, outcomes{"ended": 1})
	})
	f := n.awaitOutcomes(parent, outcomes{"ended": 1})
	must.Eq(t, 2*size.GiB, *f.Peak)
	must.Between(t, f.Booked/8, *f.Used, f.Booked/4*1.01)
}
