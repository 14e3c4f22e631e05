package cli

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/control"
)

const (
	sleepPoll = 200 * time.Millisecond
	// The command names those that it waits for after firstReminder, and then at each laterReminder.
	firstReminder, laterReminder = time.Second, 10 * time.Second
)

func sleep(in *invocation) error {
	job := ""
	if !in.all {
		job = in.words[1]
		if job == "" {
			return usagef("JOB is empty: name a job, or give -all")
		}
	}
	// The counts are read first, so that a short sleep between two polls is not missed.
	before, err := in.client().Status()
	if err != nil {
		return err
	}
	awake, err := in.client().Sleep(job)
	if err != nil {
		return err
	}
	if len(awake) == 0 {
		in.out.line(plain("No task on this node has a `sleep` block."))
		return nil
	}
	slices.SortFunc(awake, func(a, b control.Task) int {
		return cmp.Or(cmp.Compare(taskName(a), taskName(b)), cmp.Compare(a.Alloc, b.Alloc))
	})
	for remindAt := time.Now().Add(firstReminder); ; time.Sleep(sleepPoll) {
		now, err := in.client().Status()
		if err != nil {
			return err
		}
		awake = slices.DeleteFunc(awake, func(t control.Task) bool {
			outcome := sleepOutcome(serviceOf(before, t), serviceOf(now, t))
			if outcome != "" {
				in.out.line(plain("%s  %.8s  %s", taskName(t), t.Alloc, outcome))
			}
			return outcome != ""
		})
		if len(awake) > 0 && time.Now().After(remindAt) {
			remindAt = time.Now().Add(laterReminder)
			in.out.line(dim.of("Waiting for these to answer their requests and sleep. Ctrl-C stops only the waiting."))
			for _, t := range awake {
				in.out.line(dim.of("  %s  %.8s", taskName(t), t.Alloc))
			}
		}
		if err := in.out.flush(); err != nil || len(awake) == 0 {
			return err
		}
	}
}

// sleepOutcome is empty while the service has yet to sleep.
func sleepOutcome(before, now control.Sleeper) string {
	if before.State == control.Waiting {
		before.Wakes++ // that wake began before the command did
	}
	switch {
	case now.State == control.Ended:
		return "has ended"
	case now.State == control.Asleep:
		return andParked("is asleep", now.Parked)
	case now.Wakes > before.Wakes, now.AsleepSeconds > before.AsleepSeconds:
		return "slept, and a request has woken it"
	}
	return ""
}

// serviceOf takes a task that is not listed to have ended.
func serviceOf(s control.Status, t control.Task) control.Sleeper {
	if i := slices.IndexFunc(s.Services, func(s control.Sleeper) bool { return s.Task == t }); i >= 0 {
		return s.Services[i]
	}
	return control.Sleeper{State: control.Ended}
}
