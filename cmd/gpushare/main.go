// Command gpushare is the command line without the driver. It needs no cgo, and builds for macOS too.
package main

import (
	"os"

	"github.com/gpushare/gpushare/internal/cli"
)

func main() { os.Exit(cli.Run(os.Args[1:], os.Stdout, os.Stderr)) }
