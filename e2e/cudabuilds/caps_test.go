package cudabuilds

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

// Before 2.10 a cap opens a context, so a task with several cards is not simply capped on all of them.
func TestUnderCapsOldPyTorchOnTwoCardsIsRefusedItsFirstTensor(t *testing.T) {
	t.Parallel()
	builds := installed(t, "")
	testenv.Root(t)
	c, err := rig.Shared()
	must.NoError(t, err)
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	t.Cleanup(cancel)
	client, err := c.StartNode(ctx, rig.NodeConfig{Cards: []simcard.Spec{simcard.RTX4090, simcard.RTX4090}, HostPaths: []string{builds}, Client: lab.RoomyClient})
	must.NoError(t, err)
	t.Cleanup(func() { must.NoError(t, client.Close()) })
	must.NoError(t, os.CopyFS(filepath.Join(client.Sim.Dir(), "testdata"), os.DirFS("testdata")))
	n := node{client, client.Sim.Card(0), t, ctx}

	k := n.submit(share(4096)+"count = 2\nlimiter = false", n.python(oldTorch, "torch_steps.py try 9000 try 2000"))
	k.succeeds()
	must.Eq(t, []string{"9000 refused", "2000 granted"}, k.says("tried"))
}

func TestUnderCapsAccelerateFitsTheShare(t *testing.T) {
	t.Parallel()
	must.Greater(t, 2048, sizeBeside(t, 7400, 4096, "limiter = false", script(newTorch, "accelerate_map.py")).peak)
}
