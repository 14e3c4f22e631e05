package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// CUDA's results. cudahog gives notFound for a call that the driver lacks.
const (
	outOfMemory = 2
	notFound    = 500
)

// kinds are cudahog's. Those that touch the card before they can be refused come last.
var kinds = []string{"plain", "pitch", "managed", "array", "array3d", "mipmap", "vmm", "async", "pool", "graph", "captured"}

// Every kind can take these sizes exactly. The first fits a small share, and the second does not.
const fitting, excessive size.MiB = 960, 3200

// A trip is what one kind of call gave, with what was free before it, after it, after the refusal and after the release.
type trip struct {
	Granted int         `json:"granted_code"`
	Refused int         `json:"refused_code"`
	Free    [4]size.MiB `json:"free_mib"`
}

func tripSteps(kind string) string {
	return fmt.Sprintf(" say trying-%s info alloc %[1]s %dMiB info alloc %[1]s %[3]dMiB info release info", kind, fitting, excessive)
}

func readTrip(output, kind string) (t trip, err error) {
	_, rest, _ := strings.Cut(output, "trying-"+kind+"\n")
	var other int64
	free, result := "cuda free %d total %d\n", kind+" %d: %d\n"
	_, err = fmt.Sscanf(rest, free+result+free+result+free+"released\n"+free,
		&t.Free[0], &other, &other, &t.Granted, &t.Free[1], &other, &other, &t.Refused, &t.Free[2], &other, &t.Free[3], &other)
	if err != nil {
		return t, errors.New("the task did not get through it")
	}
	return t, nil
}

func (t trip) judge() error {
	near := func(a, b size.MiB) bool { return max(a-b, b-a) <= slack }
	switch {
	case t.Granted != 0:
		return fmt.Errorf("%s within the share gave error %d", fitting, t.Granted)
	case !near(t.Free[0]-t.Free[1], fitting):
		return fmt.Errorf("%s counted as %s", fitting, t.Free[0]-t.Free[1])
	case t.Refused != outOfMemory:
		return fmt.Errorf("%s past the share gave %d, not error 2", excessive, t.Refused)
	case !near(t.Free[2], t.Free[1]):
		return fmt.Errorf("the refusal left %s counted", t.Free[1]-t.Free[2])
	case !near(t.Free[3], t.Free[0]):
		return fmt.Errorf("the release left %s counted", t.Free[0]-t.Free[3])
	}
	return nil
}

// limiterCalls judges every kind by every lookup, so that one fault hides no other.
func (s *session) limiterCalls(ctx context.Context) (string, error) {
	// What is free is at most the total, so it moves with each allocation only once the allowance is used up.
	// The pause lets the context's measured overhead replace the allowance.
	steps := fmt.Sprintf("context 0MiB use %dMiB sleep %dms", s.contextAllowance, freshReading.Milliseconds())
	for _, kind := range kinds {
		steps += tripSteps(kind)
	}
	var jobs []lab.Job
	for _, how := range lookups {
		job, err := s.startHog(ctx, fixedShare+"retries = 0", "via %s %s stamp done", how, steps)
		if err != nil {
			return "", err
		}
		jobs = append(jobs, job)
	}
	var faults []error
	judged := 0
	for i, job := range jobs {
		_, ended := outputWhenDone(ctx, job)
		allocs, err := job.Allocs(ctx)
		if len(allocs) == 0 {
			return "", errors.Join(ended, err)
		}
		for _, kind := range kinds {
			name := kind + " via " + lookups[i]
			t, err := readTrip(job.Output(allocs[0]), kind)
			if err == nil {
				s.note(name, t)
				if t.Granted == notFound {
					continue
				}
				judged++
				err = t.judge()
			}
			if err != nil {
				faults = append(faults, fmt.Errorf("%s: %w", name, err))
			}
		}
		faults = append(faults, ended)
	}
	return fmt.Sprintf("of %d kinds of call by %d lookups, the driver has %d; each was counted, refused past the share, and given back",
		len(kinds), len(lookups), judged), errors.Join(faults...)
}
