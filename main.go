// Command gpushare is a Nomad task driver that lets tasks share NVIDIA cards.
// Under other file names it is also the device plugin and the command line.
package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/gpushare/gpushare/driver"
	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/checkpoint"
	"github.com/gpushare/gpushare/internal/cli"
	"github.com/gpushare/gpushare/internal/node"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/nomadstate"
	"github.com/gpushare/gpushare/internal/sandbox"
)

func main() {
	switch name, args := filepath.Base(os.Args[0]), os.Args[1:]; {
	case name == sandbox.SupervisorName:
		exitOn(sandbox.Main(args))
	case name == sandbox.GuardName:
		exitOn(node.RunGuard())
	case name == checkpoint.HelperName:
		exitOn(checkpoint.Main())
	case strings.HasPrefix(name, "nomad-driver-") && len(args) == 0:
		driver.Serve()
	case strings.HasPrefix(name, "nomad-device-") && len(args) == 0:
		nomadplugin.ServeDevice(fingerprint.NewDevicePlugin(nomadstate.Reserver))
	default:
		os.Exit(cli.Run(args, os.Stdout, os.Stderr))
	}
}

func exitOn(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
