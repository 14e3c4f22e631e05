package driver

import (
	"cmp"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/image"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/size"
)

// agentBlock is the plugin's config as it is typed. Its keys are a promise.
type agentBlock struct {
	StateDir         string   `json:"state_dir"`
	NVMLLibrary      string   `json:"nvml_library"`
	DevRoot          string   `json:"dev_root"`
	IgnoredGPUs      []string `json:"ignored_gpu_ids"`
	ReservedMemory   string   `json:"reserved_memory"`
	HostPaths        []string `json:"host_paths"`
	AllowedUsers     []string `json:"allowed_users"`
	AllowHostNetwork *bool    `json:"allow_host_network"`
	MaxProcesses     string   `json:"max_processes"`
	MetricsAddress   string   `json:"metrics_address"`
	CDISpecDirs      []string `json:"cdi_spec_dirs"`

	sharingKeys
	Pools []struct {
		Name  string   `json:"name"`
		Cards []string `json:"cards"`
		sharingKeys
	} `json:"pool"`

	Watchdog struct {
		Tolerance        string `json:"tolerance"`
		ContextAllowance string `json:"context_allowance"`
		Grace            string `json:"grace"`
		UnreadableAfter  string `json:"unreadable_after"`
		Action           string `json:"action"`
	} `json:"watchdog"`

	Images struct {
		CacheSize          string   `json:"cache_size"`
		MaxSize            string   `json:"max_size"`
		InsecureRegistries []string `json:"insecure_registries"`
	} `json:"images"`
}

type sharingKeys struct {
	RunsPerCard string `json:"runs_per_card"`
	Unit        string `json:"unit"`
	Placement   string `json:"placement"`
}

// maxRunsPerCard is far past the point where CUDA contexts alone fill a card.
const maxRunsPerCard = 256

// agentConfig is the plugin's config, checked and with its defaults.
type agentConfig struct {
	stateDir, nvmlLibrary, devRoot string
	ignoredGPUs                    []string
	reserved                       size.MiB
	hostPaths                      []sandbox.Mount
	allowedUsers                   []string
	allowHostNetwork               bool
	maxProcesses                   int
	metricsAddress                 string
	// pools starts with the default pool.
	pools            []fingerprint.Pool
	watchdog         enforcer.Config
	contextAllowance size.MiB
	images           image.Options
	cdiSpecDirs      []string
}

func (b agentBlock) read() (agentConfig, error) {
	var r reader
	c := agentConfig{
		stateDir:         r.absolute("state_dir", cmp.Or(b.StateDir, control.DefaultStateDir)),
		nvmlLibrary:      cmp.Or(b.NVMLLibrary, control.DefaultNVMLLibrary),
		devRoot:          r.absolute("dev_root", cmp.Or(b.DevRoot, control.DefaultDevRoot)),
		ignoredGPUs:      b.IgnoredGPUs,
		reserved:         r.size("reserved_memory", cmp.Or(b.ReservedMemory, control.DefaultReservedMemory), 0),
		allowedUsers:     b.AllowedUsers,
		allowHostNetwork: b.AllowHostNetwork == nil || *b.AllowHostNetwork,
		maxProcesses:     r.whole("max_processes", b.MaxProcesses, 4096, 16, 1<<22),
		metricsAddress:   b.MetricsAddress,
		pools:            b.readPools(&r),
		watchdog: enforcer.Config{
			Tolerance:       r.size("watchdog.tolerance", b.Watchdog.Tolerance, 256),
			Grace:           r.duration("watchdog.grace", b.Watchdog.Grace, 3*time.Second),
			UnreadableAfter: r.duration("watchdog.unreadable_after", b.Watchdog.UnreadableAfter, 12*time.Second),
			ReportOnly:      r.choice("watchdog.action", b.Watchdog.Action, "stop", "stop", "report") == "report",
		},
		contextAllowance: r.size("watchdog.context_allowance", b.Watchdog.ContextAllowance, 512),
		images: image.Options{
			CacheSize:          r.size("images.cache_size", b.Images.CacheSize, 100*size.GiB),
			MaxImageSize:       r.positiveSize("images.max_size", b.Images.MaxSize, 64*size.GiB),
			InsecureRegistries: b.Images.InsecureRegistries,
		},
		cdiSpecDirs: b.CDISpecDirs,
	}
	c.images.Dir = filepath.Join(c.stateDir, "images")
	if c.cdiSpecDirs == nil {
		c.cdiSpecDirs = []string{"/etc/cdi", "/var/run/cdi"}
	}
	if c.watchdog.UnreadableAfter < time.Second {
		r.failf(`watchdog.unreadable_after = %q would stop tasks for one slow reading: write at least "1s"`, b.Watchdog.UnreadableAfter)
	}
	for _, typed := range b.HostPaths {
		path, writable := strings.CutSuffix(strings.TrimSuffix(typed, ":ro"), ":rw")
		path = r.absolute("host_paths", path)
		if path == "/" || strings.Contains(path, ":") {
			r.failf(`host_paths = %q must be one folder below /, with ":rw" after it to make it writable`, typed)
		}
		c.hostPaths = append(c.hostPaths, sandbox.Mount{Source: path, Target: path, ReadOnly: !writable})
	}
	return c, r.err()
}

func (r *reader) absolute(key, path string) string {
	if !filepath.IsAbs(path) {
		r.failf("%s = %q must be an absolute path", key, path)
	}
	return filepath.Clean(path)
}

var poolName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$`)

func (b agentBlock) readPools(r *reader) []fingerprint.Pool {
	defaults := b.over(r, "", fingerprint.Pool{Name: fingerprint.DefaultPool, RunsPerCard: 4, Unit: fingerprint.UnitGiB, Placement: "spread"})
	pools := []fingerprint.Pool{defaults}
	for _, block := range b.Pools {
		pool := block.over(r, "pool.", defaults)
		pool.Name, pool.Cards = block.Name, block.Cards
		switch {
		case !poolName.MatchString(pool.Name):
			r.failf(`pool.name = %q must be up to 63 letters, digits, "-" and "_", as it becomes part of a device's name`, pool.Name)
		case slices.ContainsFunc(pools, func(p fingerprint.Pool) bool { return p.Name == pool.Name }):
			r.failf("pool.name = %q is taken: the pools so far are %s", pool.Name, poolNames(pools))
		case len(pool.Cards) == 0:
			r.failf(`pool %q has no cards: list them by index or UUID, such as cards = ["1"]`, pool.Name)
		}
		pools = append(pools, pool)
	}
	return pools
}

// over applies the keys that are set to a pool.
func (k sharingKeys) over(r *reader, prefix string, pool fingerprint.Pool) fingerprint.Pool {
	pool.RunsPerCard = r.whole(prefix+"runs_per_card", k.RunsPerCard, pool.RunsPerCard, 1, maxRunsPerCard)
	pool.Unit = r.choice(prefix+"unit", k.Unit, pool.Unit, fingerprint.UnitGiB, fingerprint.UnitShare)
	pool.Placement = r.choice(prefix+"placement", k.Placement, pool.Placement, "spread", "pack")
	return pool
}

func poolNames(pools []fingerprint.Pool) string {
	names := make([]string, len(pools))
	for i, p := range pools {
		names[i] = `"` + p.Name + `"`
	}
	return strings.Join(names, ", ")
}
