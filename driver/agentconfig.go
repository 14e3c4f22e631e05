package driver

import (
	"cmp"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/account"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/image"
	"github.com/gpushare/gpushare/internal/inventory"
	"github.com/gpushare/gpushare/internal/jobspec"
	"github.com/gpushare/gpushare/internal/launch"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/node"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/usage"
)

// agentBlock is the plugin's config as it is typed. Its keys are a promise.
type agentBlock struct {
	StateDir         string   `json:"state_dir"`
	NVMLLibrary      string   `json:"nvml_library"`
	DevRoot          string   `json:"dev_root"`
	IgnoredGPUs      []string `json:"ignored_gpu_ids"`
	ReservedMemory   string   `json:"reserved_memory"`
	MIG              *bool    `json:"mig"`
	UnifiedReserve   string   `json:"unified_reserve"`
	HostPaths        []string `json:"host_paths"`
	HostDevices      []string `json:"host_devices"`
	AllowedUsers     []string `json:"allowed_users"`
	AllowHostNetwork *bool    `json:"allow_host_network"`
	MaxProcesses     string   `json:"max_processes"`
	DefaultDisk      string   `json:"default_disk"`
	MaxDisk          string   `json:"max_disk"`
	MetricsAddress   string   `json:"metrics_address"`
	UsageRetention   string   `json:"usage_retention"`
	UsageReaders     []string `json:"usage_readers"`
	FairHalfLife     string   `json:"fair_half_life"`
	MaxYieldTimeout  string   `json:"max_yield_timeout"`
	MaxKeep          string   `json:"max_keep"`
	Parking          bool     `json:"parking"`
	CDISpecDirs      []string `json:"cdi_spec_dirs"`

	Accounts         []account.Rule   `json:"account"`
	OwnerIsNamespace bool             `json:"owner_is_namespace"`
	MaxPriority      nomadplugin.Maps `json:"max_priority"`

	sharingKeys
	Pools []struct {
		Name  string   `json:"name"`
		Cards []string `json:"cards"`
		sharingKeys
	} `json:"pool"`

	Watchdog struct {
		Interval         string `json:"interval"`
		Tolerance        string `json:"tolerance"`
		ContextAllowance string `json:"context_allowance"`
		Grace            string `json:"grace"`
		UnreadableAfter  string `json:"unreadable_after"`
		Action           string `json:"action"`
		OtherDrivers     string `json:"other_drivers"`
		Limiter          *bool  `json:"limiter"`
	} `json:"watchdog"`

	Images struct {
		CacheSize          string   `json:"cache_size"`
		MaxSize            string   `json:"max_size"`
		InsecureRegistries []string `json:"insecure_registries"`
		AuthConfig         string   `json:"auth_config"`
	} `json:"images"`
}

type sharingKeys struct {
	RunsPerCard string `json:"runs_per_card"`
	Unit        string `json:"unit"`
	Spare       string `json:"spare"`
	Placement   string `json:"placement"`

	Namespaces  []string `json:"namespaces"`
	DevicesOnly *bool    `json:"devices_only"`
	MaxPerOwner string   `json:"max_per_owner"`
	Lending     *bool    `json:"lending"`
}

func (b agentBlock) read() (node.Config, error) {
	var r jobspec.Reader
	c := node.Config{
		StateDir:         absolute(&r, "state_dir", cmp.Or(b.StateDir, control.DefaultStateDir)),
		NVMLLibrary:      cmp.Or(b.NVMLLibrary, control.DefaultNVMLLibrary),
		DevRoot:          absolute(&r, "dev_root", cmp.Or(b.DevRoot, control.DefaultDevRoot)),
		IgnoredGPUs:      b.IgnoredGPUs,
		Reserved:         r.Size("reserved_memory", cmp.Or(b.ReservedMemory, control.DefaultReservedMemory), 0),
		Kinds:            model.Kinds{NoMIG: b.MIG != nil && !*b.MIG, UnifiedReserve: r.PositiveSize("unified_reserve", b.UnifiedReserve, control.DefaultUnifiedReserve)},
		HostDevices:      b.readHostDevices(&r),
		Accounts:         b.readAccounts(&r),
		OwnerIsNamespace: b.OwnerIsNamespace,
		MaxPriority:      b.readMaxPriority(&r),
		AllowHostNetwork: b.AllowHostNetwork == nil || *b.AllowHostNetwork,
		MaxProcesses:     r.Whole("max_processes", b.MaxProcesses, 4096, 16, jobspec.MaxProcesses),
		DefaultDisk:      r.PositiveSize("default_disk", b.DefaultDisk, 0),
		MaxDisk:          r.PositiveSize("max_disk", b.MaxDisk, 0),
		MetricsAddress:   b.MetricsAddress,
		UsageRetention:   r.Duration("usage_retention", b.UsageRetention, usage.DefaultRetention),
		UsageReaders:     b.UsageReaders,
		FairHalfLife:     r.Duration("fair_half_life", b.FairHalfLife, time.Hour),
		MaxYieldTimeout:  r.Duration("max_yield_timeout", b.MaxYieldTimeout, 2*time.Minute),
		MaxKeep:          r.Duration("max_keep", b.MaxKeep, 10*time.Minute),
		Pools:            b.readPools(&r),
		Watchdog: enforcer.Config{
			Interval:        r.Duration("watchdog.interval", b.Watchdog.Interval, enforcer.DefaultInterval),
			Tolerance:       r.Size("watchdog.tolerance", b.Watchdog.Tolerance, 256),
			Grace:           r.Duration("watchdog.grace", b.Watchdog.Grace, 3*time.Second),
			UnreadableAfter: r.Duration("watchdog.unreadable_after", b.Watchdog.UnreadableAfter, 12*time.Second),
			BlockedAfter:    r.Duration("watchdog.unreadable_after", b.Watchdog.UnreadableAfter, 15*time.Minute),
			ReportOnly:      r.Choice("watchdog.action", b.Watchdog.Action, "stop", "stop", "report") == "report",
			ReportGuests:    r.Choice("watchdog.other_drivers", b.Watchdog.OtherDrivers, "stop", "stop", "report") == "report",
		},
		Limiter:          b.Watchdog.Limiter == nil || *b.Watchdog.Limiter,
		Parking:          b.Parking,
		ContextAllowance: r.OptionalSize("watchdog.context_allowance", b.Watchdog.ContextAllowance),
		Images: image.Options{
			CacheSize:          r.Size("images.cache_size", b.Images.CacheSize, 100*size.GiB),
			MaxImageSize:       r.PositiveSize("images.max_size", b.Images.MaxSize, 64*size.GiB),
			InsecureRegistries: b.Images.InsecureRegistries,
		},
		CDISpecDirs: b.CDISpecDirs,
	}
	c.Images.Dir = filepath.Join(c.StateDir, "images")
	if path := b.Images.AuthConfig; path != "" {
		c.Images.AuthConfig = absolute(&r, "images.auth_config", path)
	}
	if c.MaxDisk > 0 && c.DefaultDisk > c.MaxDisk {
		r.Failf("default_disk = %q is more than max_disk = %q: lower the one, or raise the other", b.DefaultDisk, b.MaxDisk)
	}
	if c.UsageRetention < time.Hour {
		r.Failf(`usage_retention = %q would keep next to nothing: write at least "1h", or days such as "90d"`, b.UsageRetention)
	}
	for _, name := range b.UsageReaders {
		if !namespaceName.MatchString(name) {
			r.Failf(`usage_readers = %q must be a namespace's whole name, or "*" for all`, name)
		}
	}
	if c.FairHalfLife < time.Second {
		r.Failf(`fair_half_life = %q would forget all use at once: write at least "1s"`, b.FairHalfLife)
	}
	if c.CDISpecDirs == nil {
		c.CDISpecDirs = []string{"/etc/cdi", "/var/run/cdi"}
	}
	if c.Watchdog.Interval < time.Millisecond || c.Watchdog.Interval > time.Second {
		r.Failf(`watchdog.interval = %q must be from "1ms" to "1s"`, b.Watchdog.Interval)
	}
	if c.Watchdog.UnreadableAfter < time.Second {
		r.Failf(`watchdog.unreadable_after = %q would stop tasks for one slow reading: write at least "1s"`, b.Watchdog.UnreadableAfter)
	}
	for _, typed := range b.HostPaths {
		m := launch.HostPath(typed)
		if path := absolute(&r, "host_paths", m.Source); path == "/" || strings.Contains(path, ":") {
			r.Failf(`host_paths = %q must be one folder below /, with ":rw" after it to make it writable`, typed)
		}
		c.HostPaths = append(c.HostPaths, m)
	}
	return c, r.Err()
}

func absolute(r *jobspec.Reader, key, path string) string {
	if !filepath.IsAbs(path) {
		r.Failf("%s = %q must be an absolute path", key, path)
	}
	return filepath.Clean(path)
}

// maxSpare bounds the instances that Nomad stores for each card.
const maxSpare = 16

var namespaceName = regexp.MustCompile(`^([A-Za-z0-9-]{1,128}|\*)$`)

var poolName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$`)

func (b agentBlock) readPools(r *jobspec.Reader) []model.Pool {
	defaults := b.over(r, "", model.Pool{Name: model.DefaultPool, RunsPerCard: 4, Unit: model.UnitGiB, Placement: "spread"})
	pools := []model.Pool{defaults}
	if defaults.Unit == model.UnitNVIDIA {
		defaults.Unit = model.UnitShare // nvidia/gpu names no pool, so unchanged jobs would stray into a named one
	}
	for _, block := range b.Pools {
		block.Spare = cmp.Or(block.Spare, b.Spare)
		pool := block.over(r, "pool.", defaults)
		pool.Name, pool.Cards = block.Name, block.Cards
		switch {
		case !poolName.MatchString(pool.Name):
			r.Failf(`pool.name = %q must be up to 63 letters, digits, "-" and "_", as it becomes part of a device's name`, pool.Name)
		case slices.ContainsFunc(pools, func(p model.Pool) bool { return p.Name == pool.Name }):
			r.Failf("pool.name = %q is taken: the pools so far are %s", pool.Name, model.PoolNames(pools))
		case len(pool.Cards) == 0:
			r.Failf(`pool %q has no cards: list them by index or UUID, such as cards = ["1"]`, pool.Name)
		}
		pools = append(pools, pool)
	}
	return pools
}

// over applies the keys that are set to a pool.
func (k sharingKeys) over(r *jobspec.Reader, prefix string, pool model.Pool) model.Pool {
	pool.RunsPerCard = r.Whole(prefix+"runs_per_card", k.RunsPerCard, pool.RunsPerCard, 1, inventory.MaxRunsPerCard)
	pool.Unit = r.Choice(prefix+"unit", k.Unit, pool.Unit, model.UnitGiB, model.UnitShare, model.UnitNVIDIA)
	pool.Placement = r.Choice(prefix+"placement", k.Placement, pool.Placement, "spread", "pack")
	pool.MaxPerOwner = r.Size(prefix+"max_per_owner", k.MaxPerOwner, pool.MaxPerOwner)
	pool.DevicesOnly, pool.NoLending = *cmp.Or(k.DevicesOnly, &pool.DevicesOnly), !*cmp.Or(k.Lending, new(!pool.NoLending))
	if pool.Spare = r.Number(prefix+"spare", k.Spare, 1, maxSpare); pool.DevicesOnly && k.Spare == "" {
		pool.Spare = 0
	}
	if slices.Contains(k.Namespaces, "*") {
		pool.Namespaces = nil
	} else if k.Namespaces != nil {
		pool.Namespaces = k.Namespaces
	}
	return pool
}
