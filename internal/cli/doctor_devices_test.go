//go:build linux && cgo

package cli

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

func TestDoctorSaysWhatEachHostDevicePatternGives(t *testing.T) {
	testenv.Root(t)
	root := t.TempDir()
	for name, mode := range map[string]os.FileMode{"uverbs0": 0o666, "umad0": 0o600, "imex-channels/channel0": 0o666} {
		path := filepath.Join(root, name)
		must.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		must.NoError(t, unix.Mknod(path, unix.S_IFCHR, int(unix.Mkdev(61, 0))))
		must.NoError(t, os.Chmod(path, mode))
	}
	for pattern, want := range map[string]finding{
		"uverbs*":         {level: fine, text: "gets /dev/uverbs0"},
		"u*":              {level: warning, text: "umad0 from ordinary users"},
		"imex-channels/*": {level: warning, text: "does not keep their memory apart"},
		"rdma_cm":         {level: warning, text: "matches nothing"},
		"nvidia*":         {level: failure, text: "would give every task a card"},
	} {
		e := exam{setup: control.Setup{DevRoot: root, HostDevices: []string{filepath.Join(root, pattern)}}}
		e.checkOtherDevices("")
		must.Eq(t, want.level, e.findings[0].level, must.Sprint(pattern))
		must.StrContains(t, e.findings[0].text, want.text)
	}
}

func TestDoctorWarnsOfNVENCOnlyWithTheseDriversAndSeveralCards(t *testing.T) {
	root := t.TempDir()
	warnings := func(version string) int {
		e := exam{setup: control.Setup{DevRoot: root}}
		e.checkOtherDevices(version)
		return len(e.findings)
	}
	for _, name := range []string{"nvidiactl", "nvidia-uvm", "nvidia0"} {
		must.NoError(t, os.WriteFile(filepath.Join(root, name), nil, 0o644))
	}
	must.Zero(t, warnings("580.65.06"))
	must.NoError(t, os.WriteFile(filepath.Join(root, "nvidia1"), nil, 0o644))
	for version, want := range map[string]int{"550.163.01": 0, "570.86.15": 1, "575.57.08": 1, "580.65.06": 1} {
		must.Eq(t, want, warnings(version), must.Sprint(version))
	}
}
