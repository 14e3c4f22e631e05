package cli

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/testenv"
)

// TestMain lets the test binary be the command line, since a process can load
// only one NVML library.
func TestMain(m *testing.M) {
	if os.Getenv("GPUSHARE_TEST_AS_CLI") != "" {
		os.Exit(Run(os.Args[1:], os.Stdout, os.Stderr))
	}
	m.Run()
}

// machine is a node with nothing wrong, until a test breaks it.
type machine struct {
	*simcard.Node
	t   *testing.T
	dir string
}

func newMachine(t *testing.T, kit *simcard.Kit, card simcard.Spec) machine {
	node, err := kit.NewNode(t.TempDir(), card)
	must.NoError(t, err)
	t.Cleanup(func() { must.NoError(t, node.Close()) })
	t.Setenv("GPUSHARE_STATE_DIR", "")
	m := machine{node, t, t.TempDir()}
	m.write("data/plugins/"+driverPlugin, "")
	must.NoError(t, os.Symlink(driverPlugin, m.path("data/plugins/"+devicePlugin)))
	m.write("cdi/nvidia.json", `{"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [{"name": "0", "containerEdits": {"env": ["A=1"]}}]}`)
	m.write("etc/a.json", fmt.Sprintf(`{"data_dir": %q, "client": {"enabled": true}, "plugin": {%q: {"config": {"state_dir": %q}}}}`,
		m.path("data"), devicePlugin, m.path("state")))
	m.write("etc/notes.txt", "not config")
	m.configure("")
	return m
}

func (m machine) path(name string) string { return filepath.Join(m.dir, name) }

func (m machine) write(name, text string) {
	must.NoError(m.t, os.MkdirAll(filepath.Dir(m.path(name)), 0o755))
	must.NoError(m.t, os.WriteFile(m.path(name), []byte(text), 0o755))
}

func (m machine) remove(name string) { must.NoError(m.t, os.Remove(m.path(name))) }

func (m machine) configure(more string) {
	m.write("etc/b.hcl", fmt.Sprintf(`
		plugin "docker" { config { volumes { enabled = true } } }
		plugin %q {
		  config {
		    state_dir     = %q
		    nvml_library  = %q
		    dev_root      = %q
		    cdi_spec_dirs = [%q]
		    pool { name = "class", cards = ["1"] }
		    %s
		  }
		}`, driverPlugin, m.path("state"), m.Library(), m.DevRoot(), m.path("cdi"), more))
}

func (m machine) doctor(args ...string) (code int, output string) {
	cli := exec.CommandContext(m.t.Context(), os.Args[0], append([]string{"doctor", "-config", m.path("etc")}, args...)...)
	cli.Env = append(os.Environ(), "GPUSHARE_TEST_AS_CLI=1")
	text, err := cli.CombinedOutput()
	must.NotNil(m.t, cli.ProcessState, must.Sprint(err))
	return cli.ProcessState.ExitCode(), string(text)
}

func buildKit(t *testing.T) *simcard.Kit {
	testenv.Root(t)
	kit, err := simcard.Build(t.TempDir())
	must.NoError(t, err)
	return kit
}

func mustFind(t *testing.T, output, pattern string) {
	t.Helper()
	must.RegexMatch(t, regexp.MustCompile(`(?m)^`+pattern), output)
}

func TestDoctorFindsEachFaultWithoutADriver(t *testing.T) {
	kit := buildKit(t)
	for name, c := range map[string]struct {
		spoil func(machine)
		want  string
	}{
		"nothing":             {func(machine) {}, `ok +root.*\nok +cgroups.*\nwarn +driver +no driver.*\nok +agent.*\nok +plugins.*\nok +NVML.*\nok +device nodes.*\nwarn +hard limit.*\n.*615.*\nok +reserved_memory.*\nok +CDI`},
		"a syntax error":      {func(m machine) { m.write("etc/c.hcl", "client {") }, `FAIL +agent config .*c\.hcl`},
		"a denied driver":     {func(m machine) { m.write("etc/c.hcl", `client { options = { "driver.denylist" = "qemu, gpushare" } }`) }, `FAIL +agent config .*denylist`},
		"an unlisted driver":  {func(m machine) { m.write("etc/c.hcl", `client { options { "driver.allowlist" = "exec" } }`) }, `FAIL +agent config .*allowlist`},
		"two state_dirs":      {func(m machine) { m.write("etc/c.hcl", `plugin "nomad-device-gpushare" { config { state_dir = "x" } }`) }, `FAIL +agent config .*\n.*same state_dir`},
		"a size with no unit": {func(m machine) { m.configure(`reserved_memory = 512`) }, `FAIL +agent config +reserved_memory.*no unit`},
		"no driver file":      {func(m machine) { m.remove("data/plugins/" + driverPlugin) }, `FAIL +plugins .*\n.*copy nomad-driver`},
		"no device link":      {func(m machine) { m.remove("data/plugins/" + devicePlugin) }, `FAIL +plugins .*\n.*ln -sf`},
		"a copy for a link": {func(m machine) {
			m.remove("data/plugins/" + devicePlugin)
			m.write("data/plugins/"+devicePlugin, "")
		}, `warn +plugins .*not a link`},
		"no library":      {func(m machine) { must.NoError(m.t, m.Uninstall()) }, `FAIL +NVML .*install the NVIDIA driver`},
		"only MIG":        {func(m machine) { m.Card(0).Set(simcard.MIG) }, `FAIL +NVML .*\n.*\nwarn +NVML .*MIG`},
		"all ignored":     {func(m machine) { m.configure(`ignored_gpu_ids = ["` + m.Card(0).UUID + `"]`) }, `FAIL +NVML .*no card`},
		"no nvidia-uvm":   {func(m machine) { must.NoError(m.t, os.Remove(m.DevRoot()+"/nvidia-uvm")) }, `FAIL +device nodes .*lacks nvidia-uvm\n.*nvidia-modprobe`},
		"a small reserve": {func(m machine) { m.configure(`reserved_memory = "64MiB"`) }, `warn +reserved_memory .*100 MiB.*\n.*"256MiB"`},
		"no CDI spec":     {func(m machine) { m.remove("cdi/nvidia.json") }, `warn +CDI .*\n.*nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`},
		"a torn CDI spec": {func(m machine) { m.write("cdi/nvidia.json", "{") }, `warn +CDI .*nvidia.json is unusable`},
	} {
		t.Run(name, func(t *testing.T) {
			card := simcard.RTX4090
			card.Unowned = 100
			m := newMachine(t, kit, card)
			c.spoil(m)
			// Should the config be unreadable, stay away from the default state_dir.
			code, output := m.doctor("-state-dir", m.path("state"))
			mustFind(t, output, c.want)
			must.Eq(t, strings.HasPrefix(c.want, "FAIL"), code == exitFailed, must.Sprint(output))
		})
	}
}

func TestDoctorFindsTheDriverThroughTheConfigAndPrefersItsSettings(t *testing.T) {
	m := newMachine(t, buildKit(t), simcard.RTX4090)
	m.configure(`reserved_memory = "8GiB"`)
	s := busyNode()
	s.Version, s.Notes, s.Cards[0].UUID = "0.0.1", []string{"Card 2 is skipped."}, m.Card(0).UUID
	s.Setup = control.Setup{NVMLLibrary: m.Library(), DevRoot: m.DevRoot(), PluginDir: m.path("elsewhere"), CDISpecDirs: []string{m.path("cdi")}}
	server, err := control.Serve(m.path("state"), fakeDriver{status: s})
	must.NoError(t, err)
	defer func() { _ = server.Close() }()

	code, output := m.doctor()
	must.Eq(t, exitFailed, code)
	for _, want := range []string{
		`warn +driver +version 0.0.1 is running`, `warn +driver +Card 2 is skipped`, `FAIL +plugins .*elsewhere`, `ok +device nodes`,
		`FAIL +NVML +card 1 is unhealthy: the card is lost`, `warn +reserved_memory +card 0 has 940 MiB.*\n.*"1024MiB"`,
	} {
		mustFind(t, output, want)
	}
}

func TestDoctorNamesWhatTheHostAndTheConfigLack(t *testing.T) {
	e := exam{uid: 1000, cgroupRoot: t.TempDir()}
	must.NoError(t, os.WriteFile(filepath.Join(e.cgroupRoot, "cgroup.controllers"), []byte("cpuset cpu io pids\n"), 0o644))
	e.checkRoot()
	e.checkCgroups()
	e.checkConfig(nil)
	var out screen
	must.Error(t, printFindings(&out, e.findings))
	for _, want := range []string{`FAIL +root .*\n.*sudo`, `FAIL +cgroups .*controllers: memory\n`, `FAIL +agent config .*\n.*add plugin "nomad-driver-gpushare" {}`} {
		mustFind(t, out.String(), want)
	}
}

func TestHardLimitsNeedCgroupV2AsWellAsTheCard(t *testing.T) {
	e, cards := exam{cgroupRoot: t.TempDir()}, []gpu.Card{{HardLimit: true}}
	e.checkHardLimit(cards)
	must.StrContains(t, e.findings[0].text, "needs cgroup v2")
	must.NoError(t, os.WriteFile(filepath.Join(e.cgroupRoot, "cgroup.controllers"), nil, 0o644))
	e.checkHardLimit(cards)
	must.Eq(t, fine, e.findings[1].level)
}
