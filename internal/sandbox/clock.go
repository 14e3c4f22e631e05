package sandbox

import "time"

// clock counts an attempt's time_limit, but not while the attempt is parked. Its timer is nil with no limit.
type clock struct {
	timer *time.Timer
	due   time.Time
	left  time.Duration
}

func (c *clock) pause() (inTime bool) {
	c.left = time.Until(c.due)
	return c.timer == nil || c.timer.Stop()
}

func (c *clock) resume() {
	if c.due = time.Now().Add(c.left); c.timer != nil {
		c.timer.Reset(c.left)
	}
}

func (a *attempt) startClock() {
	if a.TimeLimit == 0 {
		return
	}
	a.clock.due, a.clock.timer = time.Now().Add(a.TimeLimit), time.AfterFunc(a.TimeLimit, func() {
		if a.timedOut.Store(true); a.Grace != nil {
			a.limiter.StopHolding()
			a.windDown(*a.Grace)
		} else {
			a.kill()
		}
	})
}
