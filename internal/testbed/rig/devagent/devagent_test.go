package devagent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/moby/sys/mountinfo"
	"github.com/prometheus/procfs"
	"github.com/shoenig/test/must"
	"golang.org/x/sync/errgroup"

	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

func TestMain(m *testing.M) {
	if err := Isolate(); err != nil {
		log.Fatal(err)
	}
	m.Run()
}

func startServer(t *testing.T) (context.Context, *Server) {
	t.Helper()
	testenv.Root(t)
	nomad, err := exec.LookPath(cmp.Or(os.Getenv("GPUSHARE_NOMAD"), "nomad"))
	if err != nil {
		testenv.Missing(t, "nomad on PATH or in GPUSHARE_NOMAD")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	t.Cleanup(cancel)
	began := time.Now()
	server, err := StartServer(ctx, ServerConfig{Nomad: nomad, Dir: t.TempDir()})
	must.NoError(t, err)
	t.Logf("the server started in %s", time.Since(began))
	t.Cleanup(func() { must.NoError(t, server.Close()) })
	return ctx, server
}

func startClients(ctx context.Context, t *testing.T, server *Server, names ...string) []*Client {
	t.Helper()
	began := time.Now()
	clients := make([]*Client, len(names))
	var group errgroup.Group
	for i, name := range names {
		config := ClientConfig{Name: name, Dir: t.TempDir(), Drivers: []string{"raw_exec"}}
		group.Go(func() (err error) {
			if clients[i], err = server.StartClient(ctx, config); err != nil {
				return err
			}
			t.Cleanup(func() { must.NoError(t, clients[i].Close()) })
			return clients[i].WaitDriver(ctx, "raw_exec")
		})
	}
	must.NoError(t, group.Wait())
	t.Logf("%d clients started in %s", len(names), time.Since(began))
	return clients
}

func runShell(ctx context.Context, t *testing.T, client *Client, id, script, until string) (alloc *api.AllocationListStub) {
	t.Helper()
	job, err := client.server.Parse(fmt.Sprintf(`
variable "script" {}
job %q {
  type = "batch"
  task "shell" {
    driver = "raw_exec"
    config {
      command = "/bin/sh"
      args    = ["-c", var.script]
    }
  }
}`, id), fmt.Sprintf("script = %q", script))
	must.NoError(t, err)
	must.NoError(t, client.Run(ctx, job))
	must.NoError(t, client.await(ctx, func() error {
		allocs, _, err := client.server.API.Jobs().Allocations(id, false, query(ctx))
		if len(allocs) == 0 || allocs[0].ClientStatus != until {
			return errors.Join(fmt.Errorf("job %s is not %s", id, until), err)
		}
		alloc = allocs[0]
		return nil
	}))
	return alloc
}

func alive(pid int) bool {
	p, err := procfs.NewProc(pid)
	if err != nil {
		return false
	}
	stat, err := p.Stat()
	return err == nil && stat.State != "Z"
}

func TestIsolatedProgramHasOnlyLoopback(t *testing.T) {
	testenv.Root(t)
	interfaces, err := net.Interfaces()
	must.NoError(t, err)
	var up []string
	for _, i := range interfaces {
		if i.Flags&net.FlagUp != 0 {
			up = append(up, i.Name)
		}
	}
	must.Eq(t, []string{"lo"}, up)
}

func TestJobRunsOnItsOwnClientAndCloseLeavesNothing(t *testing.T) {
	ctx, server := startServer(t)
	clients := startClients(ctx, t, server, "closing", "staying")
	closing, staying := clients[0], clients[1]
	alloc := runShell(ctx, t, closing, "service", "exec sleep 600", api.AllocClientStatusRunning)
	must.Eq(t, closing.NodeID, alloc.NodeID)

	processes, err := closing.Processes()
	must.NoError(t, err)
	must.GreaterEq(t, 4, len(processes), must.Sprint("the agent, logmon, the executor and the task"))
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(closing.dir))
	must.NoError(t, err)
	must.SliceNotEmpty(t, mounts)

	began := time.Now()
	must.NoError(t, closing.Close())
	t.Logf("closed in %s", time.Since(began))

	for _, p := range processes {
		must.False(t, alive(p.PID))
	}
	mounts, err = mountinfo.GetMounts(mountinfo.PrefixFilter(closing.dir))
	must.NoError(t, err)
	must.SliceEmpty(t, mounts)
	must.DirNotExists(t, closing.tmp)
	_, _, err = server.API.Jobs().Info("service", nil)
	must.ErrorContains(t, err, "not found")

	alloc = runShell(ctx, t, staying, "afterwards", "cat /proc/self/cgroup >$NOMAD_ALLOC_DIR/cgroup", api.AllocClientStatusComplete)
	must.FileContains(t, filepath.Join(staying.AllocDir(alloc.ID), "alloc/cgroup"), "/nomad")
}

func TestTaskOutlivesARestartAndEndsWithAStoppedClient(t *testing.T) {
	ctx, server := startServer(t)
	client := startClients(ctx, t, server, "restarting")[0]
	alloc := runShell(ctx, t, client, "service", "echo $$ >$NOMAD_ALLOC_DIR/pid; exec sleep 600", api.AllocClientStatusRunning)
	var pid int
	must.NoError(t, client.await(ctx, func() (err error) {
		text, _ := os.ReadFile(filepath.Join(client.AllocDir(alloc.ID), "alloc/pid")) // Atoi fails until it is there.
		pid, err = strconv.Atoi(strings.TrimSpace(string(text)))
		return err
	}))

	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		must.NoError(t, client.Stop(signal))
		must.NoError(t, client.Start(ctx))
		must.Eq(t, alloc.NodeID, client.NodeID)
		must.True(t, alive(pid))
	}

	must.NoError(t, client.Stop(syscall.SIGKILL))
	must.NoError(t, client.Close())
	must.False(t, alive(pid))
}

func TestBadConfigFailsWithNomadsOwnWords(t *testing.T) {
	ctx, server := startServer(t)
	_, err := server.StartClient(ctx, ClientConfig{
		Name: "bad", Dir: t.TempDir(), Drivers: []string{"raw_exec"}, ClientHCL: "no_such_key = 1",
	})
	must.ErrorContains(t, err, "no_such_key")
}

func TestOnlyPluginsReachThePluginFolder(t *testing.T) {
	from, to := t.TempDir(), filepath.Join(t.TempDir(), "plugins")
	for _, name := range []string{"nomad-driver-gpushare", "gpushare"} {
		must.NoError(t, os.WriteFile(filepath.Join(from, name), []byte(name), 0o755))
	}
	must.NoError(t, linkPlugins(from, to))
	must.FileContains(t, filepath.Join(to, "nomad-driver-gpushare"), "nomad-driver-gpushare")
	must.FileNotExists(t, filepath.Join(to, "gpushare"))
}
