package gpu

import (
	"fmt"
	"time"
)

// A gate bounds the calls in flight. A call into C cannot be cancelled, so each
// one that hangs keeps its thread, and its place in the gate, until it returns.
type gate chan struct{}

// within runs call on a goroutine of its own and gives up on it at the deadline.
func within[T any](g gate, deadline time.Duration, call func() (T, error)) (T, error) {
	type result struct {
		value T
		err   error
	}
	done := make(chan result, 1)
	timer := time.NewTimer(deadline)
	defer timer.Stop()

	select {
	case g <- struct{}{}:
		go func() {
			var r result
			defer func() {
				// go-nvml panics on some answers, such as a list that needs room for 0 entries.
				if cause := recover(); cause != nil {
					r.err = fmt.Errorf("NVML gave a malformed answer: %v", cause)
				}
				<-g
				done <- r
			}()
			r.value, r.err = call()
		}()
		select {
		case r := <-done:
			return r.value, r.err
		case <-timer.C:
		}
	case <-timer.C:
	}
	var none T
	return none, fmt.Errorf("%w within %v", ErrTimeout, deadline)
}
