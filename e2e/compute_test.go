package e2e

import (
	"fmt"
	"regexp"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/usage"
)

// awaitBusy waits until the first card is healthy and each job's task is shown as that busy. nil is "not measured".
func (n node) awaitBusy(want map[string]*int) {
	n.t.Helper()
	n.awaitStatus(func(s control.Status) bool {
		for _, h := range s.Cards[0].Holders {
			if w := want[h.Job]; (w == nil) != (h.Busy == nil) || w != nil && *w != *h.Busy {
				return false
			}
		}
		return len(s.Cards[0].Holders) == len(want) && s.Cards[0].Healthy
	})
}

func TestComputeIsShownForEachTask(t *testing.T) {
	const address = "127.0.0.1:9471"
	n := startNode(t, rig.NodeConfig{Cards: oneCard, Plugin: fmt.Sprintf("metrics_address = %q", address), DevicePlugin: true, Drivers: []string{"raw_exec"}})
	card := n.Sim.Card(0)
	card.Set(simcard.GarbledActivity)
	n.foreign(0, "busy 10 forever")
	rest, end := n.signal("rest"), n.signal("end")
	worker := n.share("", fmt.Sprintf("fork busy 20 await %s end busy 40 await %[1]s busy 0 await %s", rest, end))
	idler := n.share("", "use 2GiB await "+end)
	guest := n.submit(rig.Job{Driver: "raw_exec", Resources: deviceBlock("gib", 2), Steps: "-card 0 busy 25 await " + end})
	n.awaitBusy(map[string]*int{worker.ID: new(60), idler.ID: new(0), guest.ID: new(25)})

	table := n.gpushareSays("status")
	must.RegexMatch(t, regexp.MustCompile(worker.ID+`/work .* 60% `), table)
	text := n.gpushareSays("status", "-json")
	must.StrContains(t, text, `"busy_percent": 25`)
	must.RegexMatch(t, regexp.MustCompile(`gpushare_task_busy_ratio\{alloc_id="`+worker.alloc().ID+`".*\} 0.6\n`), scrape(t, address))
	for _, r := range []run{worker, guest} {
		n.awaitUsage(r, func(f usage.Figures) bool { return f.Busy != nil && *f.Busy > 10 })
	}
	n.awaitUsage(idler, func(f usage.Figures) bool { return f.Busy != nil && *f.Busy == 0 })

	n.raise("rest")
	n.awaitBusy(map[string]*int{worker.ID: new(0), idler.ID: new(0), guest.ID: new(25)})

	card.Set(simcard.NoActivity)
	n.awaitBusy(map[string]*int{worker.ID: nil, idler.ID: nil, guest.ID: nil})
	must.StrNotContains(t, scrape(t, address), "gpushare_task_busy_ratio")

	card.Set(simcard.ActivityHangs)
	eventually(t, func() error { return expect(card.Calls().Hanging > 0, "no reading hangs") })
	n.share("", "use 12GiB forever").fails("GPU share exceeded")
	card.Clear(simcard.ActivityHangs)

	n.raise("end")
	for r, want := range map[*run]string{&worker: `[1-9]\d?`, &guest: `[1-9]\d?`, &idler: `0`} {
		r.succeeds()
		r.hasReport(`"ended"`)
		report, err := r.alloc().File(patient(t), "gpu-reports/work.json")
		must.NoError(t, err)
		must.RegexMatch(t, regexp.MustCompile(`\n "busy_percent": `+want+`,`), report)
	}
}
