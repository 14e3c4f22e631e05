package driver

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/image"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/oomtext"
	"github.com/gpushare/gpushare/internal/size"
)

// jobBlock is a task's config as it is typed. Its keys are a promise.
type jobBlock struct {
	Command string   `json:"command"`
	Args    []string `json:"args"`
	WorkDir string   `json:"work_dir"`

	Image      string    `json:"image"`
	Entrypoint []string  `json:"entrypoint"`
	Auth       authBlock `json:"auth"`
	ForcePull  bool      `json:"force_pull"`
	// Ports is accepted so that Docker jobs move over unchanged. The task is on the group's network already.
	Ports []string `json:"ports"`

	Network   string    `json:"network"`
	ShmSize   string    `json:"shm_size"`
	TimeLimit string    `json:"time_limit"`
	GPU       *gpuBlock `json:"gpu"`
}

type authBlock struct {
	Username string `json:"username"`
	Password string `json:"password"`
}

type gpuBlock struct {
	Fraction      string   `json:"fraction"`
	Memory        string   `json:"memory"`
	Count         string   `json:"count"`
	Pool          string   `json:"pool"`
	Clamp         bool     `json:"clamp"`
	MaxWait       string   `json:"max_wait"`
	Retries       string   `json:"retries"`
	OOMPatterns   []string `json:"oom_patterns"`
	FrameworkCaps *bool    `json:"framework_caps"`
}

const (
	maxCards       = 1024
	maxRetries     = 100
	maxOOMPatterns = 32
)

// job is a task's config, checked and with its defaults. It is part of the task's record.
type job struct {
	Command    string    `json:"command"`
	Args       []string  `json:"args"`
	WorkDir    string    `json:"work_dir"`
	Image      string    `json:"image"`
	Entrypoint []string  `json:"entrypoint"`
	Auth       authBlock `json:"auth"`
	ForcePull  bool      `json:"force_pull"`

	NoNetwork bool          `json:"no_network"`
	Shm       size.MiB      `json:"shm_mib"`
	TimeLimit time.Duration `json:"time_limit_ns"`

	// Request has a Count of 0 for a task that gets no card.
	Request       ledger.Request            `json:"request"`
	Devices       []fingerprint.Reservation `json:"devices"`
	Clamp         bool                      `json:"clamp"`
	MaxWait       time.Duration             `json:"max_wait_ns"`
	Retries       int                       `json:"retries"`
	OOMPatterns   []string                  `json:"oom_patterns"`
	FrameworkCaps bool                      `json:"framework_caps"`
}

func (b jobBlock) read(devices []fingerprint.Reservation) (job, error) {
	var r reader
	gpu := cmp.Or(b.GPU, &gpuBlock{})
	j := job{
		Command: b.Command, Args: b.Args, WorkDir: b.WorkDir,
		Image: b.Image, Entrypoint: b.Entrypoint, Auth: b.Auth, ForcePull: b.ForcePull,
		NoNetwork: r.choice("network", b.Network, "", "none") == "none",
		Shm:       r.positiveSize("shm_size", b.ShmSize, 0),
		TimeLimit: r.duration("time_limit", b.TimeLimit, 0),

		Devices: devices, Clamp: gpu.Clamp, OOMPatterns: gpu.OOMPatterns,
		MaxWait:       r.duration("gpu.max_wait", gpu.MaxWait, 0),
		Retries:       r.whole("gpu.retries", gpu.Retries, 3, 0, maxRetries),
		FrameworkCaps: gpu.FrameworkCaps == nil || *gpu.FrameworkCaps,
	}
	if len(devices) > 0 {
		j.Request = gpu.besideDevices(&r, devices)
	} else if b.GPU != nil {
		j.Request = gpu.request(&r)
	}
	b.checkProgram(&r)
	if len(j.OOMPatterns) > maxOOMPatterns || slices.ContainsFunc(j.OOMPatterns, func(p string) bool { return p == "" || len(p) > oomtext.MaxPattern }) {
		r.failf("gpu.oom_patterns takes up to %d texts of 1 to %d bytes each", maxOOMPatterns, oomtext.MaxPattern)
	}
	return j, r.err()
}

func (b jobBlock) checkProgram(r *reader) {
	switch {
	case b.Image != "":
		if err := image.CheckRef(b.Image); err != nil {
			r.failf("%v", err)
		}
	case b.Command == "":
		r.failf("there is nothing to run: set `command`, or `image`")
	case b.Entrypoint != nil || b.Auth != authBlock{} || b.ForcePull:
		r.failf("`entrypoint`, `auth` and `force_pull` need an `image`: add one, or remove them")
	}
}

func (g gpuBlock) request(r *reader) ledger.Request {
	if g.Fraction != "" && g.Memory != "" {
		r.failf("gpu.fraction = %s and gpu.memory = %q both give the share's size: keep one", shown(g.Fraction), g.Memory)
	}
	return ledger.Request{
		Pool:     cmp.Or(g.Pool, fingerprint.DefaultPool),
		Count:    r.whole("gpu.count", g.Count, 1, 0, maxCards),
		Memory:   r.positiveSize("gpu.memory", g.Memory, 0),
		Fraction: r.fraction("gpu.fraction", g.Fraction),
	}
}

// besideDevices makes the request from what Nomad's scheduler reserved.
func (g gpuBlock) besideDevices(r *reader, devices []fingerprint.Reservation) ledger.Request {
	if g.Fraction+g.Memory+g.Count+g.Pool != "" || g.Clamp {
		r.failf("the `device` block already gives the share: remove fraction, memory, count, pool and clamp from the `gpu` block")
	}
	first := devices[0]
	request := ledger.Request{Pool: first.Pool, Count: len(devices), Memory: first.Memory, Fraction: first.Fraction}
	for _, d := range devices {
		if slices.Contains(request.Cards, d.Card) {
			r.failf("Nomad put two of the task's `device` blocks on one card: give each a different constraint on " +
				"${device.attr.index}, or ask each for more than half a card, or use `gpu { count = ... }` instead")
			break
		}
		if d.Count != first.Count || d.Type != first.Type {
			r.failf("the `device` blocks ask for %d of gpushare/%s and %d of gpushare/%s: make them equal, as a task has the same share on each card",
				first.Count, first.Type, d.Count, d.Type)
			break
		}
		// The same count can be the whole of a small card and part of a large one.
		if d.Memory > 0 {
			request.Memory, request.Fraction = d.Memory, 0
		}
		request.Cards = append(request.Cards, d.Card)
	}
	return request
}
