// Command gpucheck checks gpushare on this machine's cards, through a real Nomad
// agent. scripts/gpu-check.sh bundles it, and docs/real-card.md describes the checks.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/gpushare/gpushare/example/cudahog"
	"github.com/gpushare/gpushare/example/simcard"
	"github.com/gpushare/gpushare/internal/devagent"
	"github.com/gpushare/gpushare/internal/rig"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "gpu-check:", err)
		os.Exit(1)
	}
}

func run() error {
	var o options
	flag.BoolVar(&o.simulated, "simulated", false, "use two simulated cards, which tests only the bundle itself")
	flag.StringVar(&o.python, "python", "python3", "the Python that has PyTorch")
	only := flag.String("only", checkNames(checks), "the checks to run, separated by commas")
	recordPath := flag.String("json", "gpu-check.json", "where to write the record")
	compileInto := flag.String("compile", "", "only compile the workloads into this `folder`, for the bundle")
	flag.Parse()
	if flag.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q: choose checks with -only", flag.Arg(0))
	}
	if *compileInto != "" {
		return compile(*compileInto)
	}
	chosen, err := choose(strings.Split(strings.ReplaceAll(*only, " ", ""), ","))
	if err != nil {
		return err
	}
	if os.Geteuid() != 0 {
		return errors.New("this needs root, for Nomad's cgroups and mounts: run it with sudo, and name your Python with -python")
	}
	if err := devagent.Isolate(); err != nil {
		return fmt.Errorf("%w: in a container, it must be privileged and have the host's pids", err)
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	bundle := filepath.Dir(self)
	o.rig = rig.Config{Nomad: filepath.Join(bundle, "nomad"), PluginDir: filepath.Join(bundle, "plugins"), KitDir: filepath.Join(bundle, "workloads")}

	file, err := os.Create(*recordPath)
	if err != nil {
		return fmt.Errorf("%w: choose another place with -json", err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	r := runChecks(ctx, o, chosen, os.Stderr)
	if err := errors.Join(r.writeJSON(file), file.Close(), r.writeTable(os.Stdout)); err != nil {
		return err
	}
	fmt.Println("The record is in", *recordPath)
	if failed := r.count(fail); failed > 0 {
		return fmt.Errorf("%d failed; what is known about each is above the table, and in the record", failed)
	}
	return nil
}

func compile(dir string) error {
	if _, err := simcard.Build(dir); err != nil {
		return err
	}
	_, err := cudahog.Build(dir)
	return err
}
