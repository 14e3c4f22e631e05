//go:build linux && cgo

package cli

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

// TestMain lets the test binary be the command line, since a process can load
// only one NVML library, and the supervisor of doctor's sandbox.
func TestMain(m *testing.M) {
	if os.Args[0] == sandbox.SupervisorName {
		panic(sandbox.Main(os.Args[1:]))
	}
	if os.Getenv("GPUSHARE_TEST_AS_CLI") != "" {
		os.Exit(Run(os.Args[1:], os.Stdout, os.Stderr))
	}
	if stateDir := os.Getenv("GPUSHARE_TEST_AS_DRIVER"); stateDir != "" {
		serveStatus(stateDir)
		return
	}
	m.Run()
}

// serveStatus answers with the status on its standard input, until that ends.
func serveStatus(stateDir string) {
	var s control.Status
	input := json.NewDecoder(os.Stdin)
	if err := input.Decode(&s); err != nil {
		panic(err)
	}
	if _, err := control.Serve(stateDir, fakeDriver{status: s}); err != nil {
		panic(err)
	}
	fmt.Println("serving")
	input.More()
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
	m.writeCDISpec(node.Card(0).UUID, node.Library())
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

func (m machine) writeCDISpec(card, library string) {
	m.write("cdi/nvidia.json", fmt.Sprintf(`{"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [{"name": %q,
		"containerEdits": {"mounts": [{"hostPath": %q, "containerPath": "/library"}]}}]}`, card, library))
}

func (m machine) libcuda() string { return filepath.Join(m.LibraryDir(), "libcuda.so.1") }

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
		    host_paths    = [%q]
		    pool { name = "class", cards = ["1"] }
		    %s
		  }
		}`, driverPlugin, m.path("state"), m.Library(), m.DevRoot(), m.path("cdi"), m.Dir()+":rw", more))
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
		"nothing":             {func(machine) {}, `ok +root.*\nok +cgroups.*\nwarn +driver +no driver.*\nok +agent.*\nok +plugins.*\nok +NVML.*\nok +device nodes.*\nok +CUDA.*\nok +limiter.*\nwarn +hard limit.*\n.*615.*\nok +reserved_memory.*\nok +CDI`},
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
		"no library": {func(m machine) { must.NoError(m.t, m.Uninstall()) }, `FAIL +NVML .*install the NVIDIA driver`},
		"only MIG":   {func(m machine) { m.Card(0).Set(simcard.MIG) }, `FAIL +NVML .*\n.*\nwarn +NVML .*MIG`},
		"two plugins offer nvidia/gpu": {func(m machine) {
			m.configure(`pool { name = "old", cards = ["0"], unit = "nvidia" }`)
			m.write("etc/c.hcl", `plugin "nomad-device-nvidia" { config { enabled = true } }`)
		}, `FAIL +nvidia/gpu .*clashes with nomad-device-nvidia`},
		"the other has only a file": {func(m machine) {
			m.configure(`unit = "nvidia"`)
			m.write("data/plugins/"+nvidiaPlugin, "")
		}, `FAIL +nvidia/gpu .*clashes with nomad-device-nvidia`},
		"the other is switched off": {func(m machine) {
			m.configure(`unit = "nvidia"`)
			m.write("etc/c.hcl", `plugin "nomad-device-nvidia" { config { enabled = false } }`)
		}, `ok +nvidia/gpu .*only gpushare`},
		"the other has the same cards": {func(m machine) { m.write("etc/c.hcl", `plugin "nomad-device-nvidia" {}`) }, `warn +nvidia/gpu .*hands out whole`},
		"all ignored":                  {func(m machine) { m.configure(`ignored_gpu_ids = ["` + m.Card(0).UUID + `"]`) }, `FAIL +NVML .*no card`},
		"ignored in lower case":        {func(m machine) { m.configure(`ignored_gpu_ids = ["` + strings.ToLower(m.Card(0).UUID) + `"]`) }, `FAIL +NVML .*no card`},
		"no nvidia-uvm":                {func(m machine) { must.NoError(m.t, os.Remove(m.DevRoot()+"/nvidia-uvm")) }, `FAIL +device nodes .*lacks nvidia-uvm\n.*nvidia-modprobe`},
		"a small reserve":              {func(m machine) { m.configure(`reserved_memory = "64MiB"`) }, `warn +reserved_memory .*100 MiB.*\n.*"256MiB"`},
		"no CDI spec":                  {func(m machine) { m.remove("cdi/nvidia.json") }, `ok +CDI +no spec .*beside NVML`},
		"a CDI spec by index":          {func(m machine) { m.writeCDISpec("0", m.Library()) }, `FAIL +CDI .*does not name card 0 by its UUID.*\n.*nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`},
		"a stale CDI spec":             {func(m machine) { m.writeCDISpec(m.Card(0).UUID, m.path("gone")) }, `warn +CDI .*out of date.*gone`},
		"no libcuda":                   {func(m machine) { must.NoError(m.t, os.Remove(m.libcuda())) }, `FAIL +CUDA .*libcuda.so.1: cannot open shared object file`},
		"a libcuda for root only":      {func(m machine) { must.NoError(m.t, os.Chmod(m.libcuda(), 0o700)) }, `FAIL +CUDA .*does not start in a sandbox`},
		"a torn libcuda":               {func(m machine) { must.NoError(m.t, os.Truncate(m.libcuda(), 10)) }, `FAIL +CUDA .*file too short`},
		"WSL2":                         {func(m machine) { must.NoError(m.t, os.Rename(m.DevRoot()+"/nvidiactl", m.DevRoot()+"/dxg")) }, `FAIL +WSL2 +WSL2 is not supported`},
		"a torn CDI spec":              {func(m machine) { m.write("cdi/nvidia.json", "{") }, `warn +CDI .*nvidia.json is unusable`},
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

func TestASandboxGetsLibrariesThatOnlyTheLoaderCanFind(t *testing.T) {
	kit := buildKit(t)
	for name, setUp := range map[string]string{
		"through LD_LIBRARY_PATH": `export LD_LIBRARY_PATH=$LIBS`,
		"through ld.so.conf":      `echo "$LIBS" >conf && /sbin/ldconfig -iX -f conf -C cache && mount --bind cache /etc/ld.so.cache`,
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t, kit, simcard.RTX4090)
			m.write("etc/c.hcl", fmt.Sprintf(`plugin %q { config { state_dir = %q, dev_root = %q, cdi_spec_dirs = [%q] } }`,
				driverPlugin, m.path("state"), m.DevRoot(), m.path("cdi")))
			m.remove("etc/b.hcl")
			cli := exec.CommandContext(t.Context(), "sh", "-c", setUp+` && exec "$0" doctor -config etc`, os.Args[0])
			cli.Dir, cli.Env = m.dir, append(os.Environ(), "GPUSHARE_TEST_AS_CLI=1", "LIBS="+m.LibraryDir(), "TMPDIR="+m.dir)
			cli.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
			output, err := cli.CombinedOutput()
			must.NoError(t, err, must.Sprint(string(output)))
			mustFind(t, string(output), `ok +CUDA .*`+regexp.QuoteMeta(m.LibraryDir()))
			left, err := filepath.Glob(m.path("doctor*"))
			must.NoError(t, err)
			must.SliceEmpty(t, left)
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

func TestDoctorFindsNVMLThroughTheAgentsLibraryPath(t *testing.T) {
	m := newMachine(t, buildKit(t), simcard.RTX4090)
	s := busyNode()
	s.Cards = s.Cards[:1]
	s.Cards[0].UUID = m.Card(0).UUID
	s.Setup = control.Setup{NVMLLibrary: control.DefaultNVMLLibrary, DevRoot: m.DevRoot(), CDISpecDirs: []string{m.path("cdi")}}

	driver := exec.CommandContext(t.Context(), os.Args[0])
	driver.Env = append(os.Environ(), "GPUSHARE_TEST_AS_DRIVER="+m.path("state"), "LD_LIBRARY_PATH="+m.path("etc")+"::"+m.LibraryDir())
	input, err := driver.StdinPipe()
	must.NoError(t, err)
	said, err := driver.StdoutPipe()
	must.NoError(t, err)
	must.NoError(t, driver.Start())
	defer func() { _, _ = input.Close(), driver.Wait() }()
	must.NoError(t, json.NewEncoder(input).Encode(s))
	_, err = fmt.Fscanf(said, "serving")
	must.NoError(t, err)

	code, output := m.doctor()
	mustFind(t, output, `ok +CUDA .*`+regexp.QuoteMeta(m.LibraryDir()))
	must.Zero(t, code, must.Sprint(output))
}

// Hardened nodes give root a umask of 077, and programs installed under it are root's alone.
func TestDoctorPassesANodeWhateverTheUmaskAndItsOwnMode(t *testing.T) {
	m := newMachine(t, buildKit(t), simcard.RTX4090)
	for name, c := range map[string]struct{ setUp, want string }{
		"umask": {`umask 077 && install -m 755 "$0" "$1"`, `ok +CUDA.*\nok +limiter`},
		"mode":  {`install -m 700 "$0" "$1"`, `ok +CUDA.*\nok +limiter`},
	} {
		t.Run(name, func(t *testing.T) {
			cli := exec.CommandContext(t.Context(), "sh", "-c", c.setUp+` && exec "$1" doctor -config "$2"`, os.Args[0], m.path(name), m.path("etc"))
			cli.Env = append(os.Environ(), "GPUSHARE_TEST_AS_CLI=1")
			output, err := cli.CombinedOutput()
			must.NoError(t, err, must.Sprint(string(output)))
			mustFind(t, string(output), c.want)
		})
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
