// Package bubble runs a test on testing/synctest's clock, safely under the race detector.
package bubble

import (
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
)

var (
	raceDetector bool
	// processors guards GOMAXPROCS, which belongs to the whole process.
	processors sync.Mutex
)

// Test is synctest.Test, on one processor if the race detector is on.
//
// Go runs a timer that is already due on the thread that sets or reads it, and
// gives all timers of a bubble one race context. Two threads in that context
// crash the detector: https://go.dev/issue/78156.
func Test(t *testing.T, test func(*testing.T)) {
	t.Helper()
	if raceDetector {
		processors.Lock()
		defer processors.Unlock()
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	}
	synctest.Test(t, test) //nolint:forbidigo // All other tests come through here.
}
