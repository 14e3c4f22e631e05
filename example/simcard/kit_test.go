package simcard

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/shoenig/test/must"
)

func TestABuiltKitNeedsNoCompiler(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	_, err := Build(t.TempDir())
	must.ErrorContains(t, err, "install gcc")
	_, err = OpenKit(t.TempDir())
	must.ErrorContains(t, err, "no simulated card has been built")

	opened, err := OpenKit(kit.dir)
	must.NoError(t, err)
	node, err := opened.NewNode(t.TempDir(), RTX4060)
	must.NoError(t, err)
	must.Eq(t, "7816\n", succeed(t, node.Card(0).Command("total")))
	must.NoError(t, node.Close())
}

func TestWithoutAStaticLibcTheWorkloadIsLinkedDynamically(t *testing.T) {
	cc, err := exec.LookPath("cc")
	must.NoError(t, err)
	bin := t.TempDir()
	must.NoError(t, place(filepath.Join(bin, "cc"), []byte("#!/bin/sh\ncase $* in *-static) exit 1; esac\nexec \"$REAL_CC\" \"$@\"\n"), 0o755))
	t.Setenv("REAL_CC", cc)
	t.Setenv("PATH", bin+":"+os.Getenv("PATH"))

	dynamic, err := Build(t.TempDir())
	must.NoError(t, err)
	must.False(t, dynamic.Static)
	node, err := dynamic.NewNode(t.TempDir(), RTX4060)
	must.NoError(t, err)
	must.Eq(t, "1032\n", succeed(t, node.Card(0).Command("use", "1GiB", "used")))
	must.NoError(t, node.Close())
}

func TestANodeMadeAgainIsEmptyAndKeepsItsUUIDs(t *testing.T) {
	first := newNode(t, lingering(time.Hour))
	succeed(t, first.Card(0).Command("use", "1GiB"))
	again, err := kit.NewNode(first.Dir(), RTX4090)
	must.NoError(t, err)
	must.Eq(t, "8\n", succeed(t, again.Card(0).Command("used")))
	must.Eq(t, first.Card(0).UUID, again.Card(0).UUID)
	must.NotEq(t, first.Card(0).UUID, newNode(t, RTX4090).Card(0).UUID)
	must.NoError(t, again.Close())
}

func TestAnImpossibleNodeIsRefused(t *testing.T) {
	tiny := T4
	tiny.Total = 500
	_, err := kit.NewNode(t.TempDir(), T4, tiny)
	must.ErrorContains(t, err, "card 1: its total (500 MiB) must be from 558 MiB")
	_, err = kit.NewNode(t.TempDir(), make([]Spec, 17)...)
	must.ErrorContains(t, err, "at most 16 cards")
}
