package inventory

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/bubble"
)

type migNode struct {
	*Inventory
	nvml   migNVML
	layout *Layout
}

// migNVML has one card in MIG mode, and another that never answers.
type migNVML struct {
	Cards
	instances []gpu.Card
}

func (n *migNVML) Discover() (gpu.Inventory, error) {
	return gpu.Inventory{
		DriverVersion: "580", Cards: append([]gpu.Card{}, n.instances...), Parents: []gpu.Card{{UUID: "GPU-0"}}, Skipped: map[int]string{}, Incomplete: true,
	}, nil
}

func (*migNVML) RecoveryAction(string) (gpu.Action, error) { return gpu.NoAction, nil }

// unreadable is what the watchdog gets of such a node's cards.
type unreadable struct{ enforcer.Cards }

var errNoAnswer = errors.New("it did not answer when the cards were listed")

func (unreadable) Used(string) (size.MiB, error)               { return 0, errNoAnswer }
func (unreadable) List(string, bool) (gpu.Listing, error)      { return gpu.Listing{}, errNoAnswer }
func (unreadable) Activity(string) (gpu.Activity, error)       { return nil, errNoAnswer }
func (unreadable) WatchTotal(string, gpu.Band) <-chan struct{} { return nil }

func startMIGNode(t *testing.T, root string, pools ...model.Pool) *migNode {
	minors := filepath.Join(root, "proc/driver/nvidia-caps/mig-minors")
	must.NoError(t, os.MkdirAll(filepath.Dir(minors), 0o755))
	must.NoError(t, os.WriteFile(minors, []byte("gpu0/gi1/access 3\ngpu0/gi1/ci0/access 4\ngpu0/gi2/access 5\ngpu0/gi2/ci0/access 6\n"), 0o644))
	n := &migNode{}
	n.Inventory = New(Options{
		StateDir: root, DevRoot: filepath.Join(root, "dev"), Reserved: 8 * size.GiB, Pools: append([]model.Pool{{Name: model.DefaultPool}}, pools...),
		Cards: &n.nvml, Log: hclog.NewNullLogger(), Changed: func(l *Layout) { n.layout = l }, Holders: func(string) int { return 0 },
		Watchdog: enforcer.New(t.Context(), enforcer.Config{UnreadableAfter: time.Hour}, unreadable{}, func(enforcer.Reading) ledger.Claims { return ledger.Claims{} }),
	})
	n.Load("boot")
	return n
}

func (n *migNode) remake(instances ...gpu.Card) {
	n.nvml.instances = instances
	n.discover()
	synctest.Wait()
}

func instance(id int, total size.MiB) gpu.Card {
	return gpu.Card{UUID: fmt.Sprintf("MIG-%d-%d", id, total), Total: total, MIG: model.MIG{Parent: "GPU-0", Place: id, GPUInstance: id}}
}

func (n *migNode) watch(c gpu.Card, guest bool) *enforcer.Watch {
	return n.Watchdog.Watch(enforcer.Tenant{Grant: ledger.Grant{Cards: []string{c.UUID}}, Guest: guest, Pids: func() ([]int, error) { return nil, nil }, Kill: func() {}})
}

func TestAnInstanceIsClosedWhileAnotherTaskHasNodesThatOpenIt(t *testing.T) {
	root := t.TempDir()
	bubble.Test(t, func(t *testing.T) {
		n, old := startMIGNode(t, root), instance(1, 20*size.GiB)
		n.remake(old)
		own := n.watch(old, false)
		n.watch(old, true)
		n.remake()
		must.Eq(t, gpu.ErrDestroyed.Error(), (<-own.Notices).Cause)
		own.End()
		must.NoError(t, n.layout.Publish(root))

		// The guest is not stopped, and outlasts the driver.
		n = startMIGNode(t, root)
		guest := n.watch(old, true)
		made := []gpu.Card{instance(1, 40*size.GiB), instance(2, 20*size.GiB)}
		n.remake(made...)
		must.StrContains(t, n.layout.Cards[0].Problem, old.UUID)
		must.Eq(t, "", n.layout.Cards[1].Problem)
		guest.End()
		n.remake(made...)
		must.Eq(t, "", n.layout.Cards[0].Problem)
	})
}

func TestAnInstanceThatIsMissingOrTooSmallIsNotedAndHarmsNoOther(t *testing.T) {
	root := t.TempDir()
	bubble.Test(t, func(t *testing.T) {
		n := startMIGNode(t, root, model.Pool{Name: "named", Cards: []string{"0:2"}})
		n.remake()
		must.Eq(t, []string{"named"}, n.layout.lacking)

		n.remake(instance(1, 5*size.GiB), instance(2, 20*size.GiB))
		must.NoError(t, n.layout.Misfit)
		must.Len(t, 1, n.layout.Cards)
		must.StrContains(t, strings.Join(n.layout.Notes, ""), "Card 0:1 is skipped: reserved_memory")
	})
}
