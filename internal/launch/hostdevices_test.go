package launch

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

// standInDev has two cards and some other devices. Linux keeps their major for local use, so no driver is behind them.
func standInDev(t *testing.T) string {
	testenv.Root(t)
	root := t.TempDir()
	in := func(name string) string {
		must.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(root, name)), 0o755))
		return filepath.Join(root, name)
	}
	for name, minor := range map[string]uint32{
		"nvidia0": 0, "nvidia1": 1, "copy": 1, "nvidiactl": 255, "nvidia-uvm": 254, "nvidia-caps/nvidia-cap21": 21,
		"infiniband/uverbs0": 30, "infiniband/uverbs1": 31, "dri/renderD128": 128, "dri/renderD129": 129,
	} {
		must.NoError(t, unix.Mknod(in(name), unix.S_IFCHR, int(unix.Mkdev(60, minor))))
	}
	must.NoError(t, unix.Mknod(in("disk"), unix.S_IFBLK, int(unix.Mkdev(60, 40))))
	for link, to := range map[string]string{
		"char/60:1": "../nvidia1", "infiniband/by-path/gone": "../uverbs2",
		"sys/60:128/device/driver": "../drivers/i915", "sys/60:129/device/driver": "../drivers/nvidia",
	} {
		must.NoError(t, os.Symlink(to, in(link)))
	}
	before := deviceFolders
	deviceFolders = in("sys")
	t.Cleanup(func() { deviceFolders = before })
	return root
}

func TestHostDevicesNeverGiveACard(t *testing.T) {
	m := Machine{DevRoot: standInDev(t)}
	const card, other = "would give every task a card", "no character device"
	for pattern, want := range map[string]struct{ gives, refusal string }{
		"infiniband/*":             {gives: "/dev/infiniband/uverbs0 /dev/infiniband/uverbs1"},
		"infiniband/by-path/*":     {},
		"gdrdrv":                   {},
		"dri/*":                    {"/dev/dri/renderD128", card},
		"nvidia1":                  {refusal: card},
		"copy":                     {refusal: card},
		"char/*":                   {refusal: card},
		"nvidia-caps/nvidia-cap21": {refusal: card},
		"nvidia-caps/nvidia-cap?":  {refusal: card},
		"infiniband":               {refusal: other},
		"disk":                     {refusal: other},
		"infiniband/[":             {refusal: "must be a path or a pattern"},
		"../elsewhere":             {refusal: "must be a path or a pattern"},
	} {
		t.Run(pattern, func(t *testing.T) {
			devices, err := m.MatchHostDevices(m.DevRoot + "/" + pattern)
			var targets []string
			for _, d := range devices {
				targets = append(targets, d.Target)
			}
			must.Eq(t, want.gives, strings.Join(targets, " "))
			if want.refusal == "" {
				must.NoError(t, err)
			} else {
				must.ErrorContains(t, err, want.refusal)
			}
		})
	}
}

func TestANodeThatTwoPatternsMatchIsGivenOnce(t *testing.T) {
	root := standInDev(t)
	m := Machine{DevRoot: root, HostDevices: []string{root + "/nvidiactl", root + "/infiniband/*", root + "/infiniband/uverbs0"}}
	must.Len(t, 3+2, m.Devices([]gpu.Card{{Minor: 1}}))
}
