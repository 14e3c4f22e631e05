package rig

import (
	"context"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/gpushare/gpushare/internal/testbed/rig/devagent"
)

var started atomic.Pointer[Cluster]

// Shared is the one server of a package's tests, each of which has nodes of its own. It starts at the first call.
var Shared = sync.OnceValues(func() (*Cluster, error) {
	c, err := Start(context.Background(), Config{})
	started.Store(c)
	return c, err
})

// RunTests is the TestMain of a package that uses Shared. It returns the exit code.
func RunTests(run func() int) int {
	code, err := 1, devagent.Isolate()
	if err == nil {
		code = run()
	}
	if c := started.Load(); c != nil {
		err = c.Close()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return code
}
