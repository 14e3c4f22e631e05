package bubble

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shoenig/test/must"
)

// With synctest.Test in place of Test, this crashes the race detector.
func TestGoroutinesMayFireTimersAtOnce(t *testing.T) {
	const goroutines, timers = 8, 5000
	before := runtime.GOMAXPROCS(0)
	var fired atomic.Int64
	Test(t, func(*testing.T) {
		var all sync.WaitGroup
		for range goroutines {
			all.Go(func() {
				for range timers {
					done := make(chan struct{})
					time.AfterFunc(0, func() { close(done) })
					<-done
					<-time.After(0)
					fired.Add(1)
				}
			})
		}
		all.Wait()
	})
	must.Eq(t, goroutines*timers, fired.Load())
	must.Eq(t, before, runtime.GOMAXPROCS(0))
}
