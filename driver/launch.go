package driver

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/caps"
	"github.com/gpushare/gpushare/internal/sandbox"
)

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// launch describes the attempt to the supervisor, which starts it.
func (t *task) launch() error {
	if t.Job.Image != "" && t.image.Rootfs == "" {
		return errImageGone
	}
	args, err := t.argv()
	if err != nil {
		return err
	}
	config, cards := t.node.config, t.node.cards(t.Grant.Cards)
	share := caps.Share{
		Size: t.Grant.Share, Allowance: config.contextAllowance, Cards: t.Grant.Cards, Attempt: t.Attempt,
		HardLimit: t.setHardLimit(cards), FrameworkCaps: t.Job.FrameworkCaps,
	}
	for _, c := range cards {
		if c.Total == 0 {
			return errCardGone(c.UUID)
		}
		share.CardTotal = max(share.CardTotal, c.Total-c.Reserve)
	}
	env, args := caps.Apply(t.env(), args, share)
	network := t.Task.Network
	l := sandbox.Launch{
		Attempt: t.Attempt, Args: args, User: t.User, Image: t.image.Rootfs,
		WorkDir: path.Join("/", cmp.Or(t.Job.WorkDir, t.image.Config.WorkingDir)),
		Mounts:  t.mounts(), Hidden: slices.Concat(t.node.agentPaths, dataPaths(t.Task.AllocDir)),
		Devices: t.devices(cards), CDI: t.cdi(),
		Network: sandbox.Network{
			None: t.Job.NoNetwork, Namespace: network.Namespace, Hostname: network.Hostname, Address: network.Address,
			Servers: network.Servers, Searches: network.Searches, Options: network.Options,
		},
		Cgroup: t.Cgroup, Limits: t.limits(), TimeLimit: t.Job.TimeLimit, OOMPatterns: t.Job.OOMPatterns,
	}
	for _, name := range slices.Sorted(maps.Keys(env)) {
		l.Env = append(l.Env, name+"="+env[name])
	}
	return t.supervisor.Launch(l)
}

func (t *task) argv() ([]string, error) {
	if t.Job.Image == "" {
		return append([]string{t.Job.Command}, t.Job.Args...), nil
	}
	return t.image.Config.Argv(t.Job.Entrypoint, t.Job.Command, t.Job.Args)
}

// env layers the job's variables over the image's, and those over the defaults.
func (t *task) env() map[string]string {
	env := map[string]string{"PATH": defaultPath, "HOME": t.User.Home, "USER": t.User.Name, "LOGNAME": t.User.Name}
	for _, pair := range t.image.Config.Env {
		// An image's HOME is its own user's, and closed to any other.
		if name, value, _ := strings.Cut(pair, "="); name != "" && (name != "HOME" || t.User.Home != sandbox.Home) {
			env[name] = value
		}
	}
	maps.Copy(env, t.Task.Env)
	maps.DeleteFunc(env, func(name, _ string) bool { return strings.HasPrefix(name, fingerprint.ReservationPrefix) })
	return env
}

// setHardLimit reports whether the share now holds on every card, before the task's first instruction.
func (t *task) setHardLimit(cards []fingerprint.Card) bool {
	if !(fingerprint.Node{Cards: cards}).HardLimit() {
		return false
	}
	dir, err := t.Cgroup.Create()
	for _, c := range cards {
		if err == nil {
			err = t.node.nvml.SetLimit(c.UUID, dir, t.Grant.Share)
		}
	}
	if err != nil {
		// Removing the cgroup clears a limit that was set: caps on top of one would shrink the share twice.
		t.log().Warn("could not set the hard limit", "error", errors.Join(err, t.Cgroup.Remove()))
		t.emit(noHardLimit(err))
	}
	return err == nil
}

func (t *task) mounts() []sandbox.Mount {
	mounts := slices.Clone(t.node.config.hostPaths)
	for _, m := range t.Task.Mounts {
		mounts = append(mounts, sandbox.Mount{
			Source: m.HostPath, Target: path.Join("/", m.TaskPath), ReadOnly: m.ReadOnly,
			Follow: m.Propagation == "host-to-task" || m.Propagation == "bidirectional",
		})
	}
	return mounts
}

func (t *task) devices(cards []fingerprint.Card) []sandbox.Device {
	var names []string
	for _, c := range cards {
		names = append(names, fmt.Sprint("nvidia", c.Minor))
	}
	devRoot := t.node.config.devRoot
	if len(cards) > 0 {
		names = append(names, "nvidiactl", "nvidia-uvm")
		// Profilers want this one, where there is one.
		if _, err := os.Stat(filepath.Join(devRoot, "nvidia-uvm-tools")); err == nil {
			names = append(names, "nvidia-uvm-tools")
		}
	}
	var devices []sandbox.Device
	for _, name := range names {
		devices = append(devices, sandbox.Device{Source: filepath.Join(devRoot, name), Target: "/dev/" + name, Permissions: "rw"})
	}
	for _, d := range t.Task.Devices {
		devices = append(devices, sandbox.Device{Source: d.HostPath, Target: cmp.Or(d.TaskPath, d.HostPath), Permissions: cmp.Or(d.Permissions, "rw")})
	}
	return devices
}

// cdi brings NVIDIA's libraries into an image. Other tasks see the host's.
func (t *task) cdi() sandbox.CDI {
	if t.Job.Image == "" || !t.wantsCard() {
		return sandbox.CDI{}
	}
	cdi, found := sandbox.FindCDI(t.node.config.cdiSpecDirs, t.Grant.Cards)
	if !found && t.Attempt == 1 {
		t.emit(noCDISpec)
	}
	return cdi
}

func (t *task) limits() sandbox.Limits {
	// The kernel's bounds for CPU shares.
	const leastShares, mostShares = 2, 1 << 18
	l := sandbox.Limits{
		CPUShares: uint64(min(max(t.Task.CPUShares, leastShares), mostShares)), Cpuset: t.Task.Cpuset,
		Memory: t.Task.Memory, Processes: int64(t.node.config.maxProcesses),
	}
	if t.Task.MemoryMax != 0 {
		l.Memory, l.MemoryLow = max(0, t.Task.MemoryMax), t.Task.Memory
	}
	l.Shm = cmp.Or(t.Job.Shm, max(1, l.Memory/2, t.Task.Memory/2))
	return l
}

// signalToStop defaults as Nomad's own drivers do: `exec` to SIGINT, `docker` to the image's or SIGTERM.
func (t *task) signalToStop() syscall.Signal {
	if asked := t.stopSignal.Load(); asked != 0 {
		return syscall.Signal(asked)
	}
	if t.Job.Image == "" {
		return syscall.SIGINT
	}
	own, _ := parseSignal(t.image.Config.StopSignal)
	return cmp.Or(own, syscall.SIGTERM)
}
