package devagent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
)

// containerd's defaults would write to /opt, and serve Kubernetes.
const containerdTOML = `version = 2
root = "%[1]s/containerd"
state = "%[1]s/containerd-state"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
[grpc]
address = "%[1]s/containerd.sock"
`

// Docker is a Docker engine that shares no socket, folder or cgroup with the machine's own.
// It has no bridge, so a container has the host's network or none.
type Docker struct {
	// root is where the packages are unpacked.
	root, dir           string
	containerd, dockerd *agent
	family              family
}

// StartDocker starts the engine that is unpacked under root, and returns once it answers. Its
// runtime "nvidia" is plain runc, which is enough for the simulated card.
func StartDocker(ctx context.Context, root string) (*Docker, error) {
	// The name is short, as it holds sockets.
	dir, err := os.MkdirTemp("", "docker")
	if err != nil {
		return nil, err
	}
	d := &Docker{root: root, dir: dir, containerd: &agent{dir: dir}, dockerd: &agent{dir: dir}}
	if err := d.start(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("starting Docker: %w", err), d.Close())
	}
	return d, nil
}

func (d *Docker) start(ctx context.Context) error {
	at := func(name string) string { return filepath.Join(d.dir, name) }
	if err := errors.Join(
		os.WriteFile(at("containerd.toml"), fmt.Appendf(nil, containerdTOML, d.dir), 0o644),
		os.WriteFile(at("daemon.json"), fmt.Appendf(nil, `{"deprecated-key-path": %q}`, at("key.json")), 0o644),
		os.Mkdir(d.Programs(), 0o755),
	); err != nil {
		return err
	}
	for _, folder := range []string{"usr/bin", "usr/sbin"} {
		programs, _ := filepath.Glob(filepath.Join(d.root, folder, "*"))
		for _, program := range programs {
			if err := os.Symlink(program, filepath.Join(d.Programs(), filepath.Base(program))); err != nil && !errors.Is(err, os.ErrExist) {
				return err
			}
		}
	}
	if err := d.containerd.spawn(d.program(context.Background(), "containerd", "--config", at("containerd.toml")), d.family.join); err != nil {
		return err
	}
	if err := d.containerd.await(ctx, func() error { _, err := os.Stat(at("containerd.sock")); return err }); err != nil {
		return err
	}
	if err := d.dockerd.spawn(d.program(context.Background(), "dockerd", "--config-file", at("daemon.json"),
		"--host", d.Endpoint(), "--containerd", at("containerd.sock"), "--group", "root",
		"--data-root", at("data"), "--exec-root", at("exec"), "--pidfile", at("pid"),
		"--cgroup-parent", "/"+filepath.Base(d.dir), "--exec-opt", "native.cgroupdriver=cgroupfs",
		"--iptables=false", "--ip-forward=false", "--bridge=none", "--storage-driver=vfs",
		"--add-runtime", "nvidia="+filepath.Join(d.Programs(), "runc")), d.family.join); err != nil {
		return err
	}
	return d.dockerd.await(ctx, func() error { return d.Command(ctx, "version").Run() })
}

// Programs is the folder of the engine's programs, such as runc.
func (d *Docker) Programs() string { return filepath.Join(d.dir, "bin") }

// Endpoint is the engine's socket, as Nomad's docker plugin wants it.
func (d *Docker) Endpoint() string { return "unix://" + filepath.Join(d.dir, "docker.sock") }

// Command is the `docker` command, aimed at this engine.
func (d *Docker) Command(ctx context.Context, args ...string) *exec.Cmd {
	return d.program(ctx, "docker", append([]string{"--host", d.Endpoint(), "--config", filepath.Join(d.dir, "client")}, args...)...)
}

func (d *Docker) program(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, filepath.Join(d.Programs(), name), args...)
	cmd.Env = []string{"PATH=" + d.Programs() + ":" + os.Getenv("PATH"), "HOME=" + d.dir}
	return cmd
}

// Close removes the engine's containers, processes, mounts, cgroups and files.
func (d *Docker) Close() error {
	var errs []error
	if d.dockerd.running() {
		ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
		defer cancel()
		// The engine's own shutdown would give each container ten seconds.
		ids, err := d.Command(ctx, "ps", "--quiet").Output()
		if errs = append(errs, err); len(ids) > 0 {
			_ = d.Command(ctx, append([]string{"kill"}, strings.Fields(string(ids))...)...).Run() // one may have just ended
		}
	}
	errs = append(errs, d.dockerd.stop(syscall.SIGTERM), d.containerd.stop(syscall.SIGTERM), d.family.kill(), unmountUnder(d.dir))
	for _, cgroup := range cgroupDirs(filepath.Base(d.dir)) {
		errs = append(errs, removeCgroup(cgroup))
	}
	return errors.Join(append(errs, os.RemoveAll(d.dir))...)
}
