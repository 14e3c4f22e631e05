package cluster

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"
)

const (
	usageJobPrefix = "gpushare-usage-"
	// usagePriority is the highest that can preempt nothing.
	usagePriority = 10
	// MaxUsageWait is the longest that a question is open.
	MaxUsageWait = 10 * time.Minute
)

// usageJob asks for the least that Nomad allows, in every datacenter and node pool.
func usageJob(namespace string, from, until time.Time, by string) *api.Job {
	question := map[string]any{"from": from.Format(time.RFC3339Nano), "by": by}
	if !until.IsZero() {
		question["to"] = until.Format(time.RFC3339Nano)
	}
	return &api.Job{
		ID: new(usageJobPrefix + strings.ToLower(rand.Text()[:12])), Namespace: &namespace, Type: new(api.JobTypeSysbatch),
		Priority: new(usagePriority), Datacenters: []string{"*"}, NodePool: new(api.NodePoolAll),
		TaskGroups: []*api.TaskGroup{{
			Name:          new("usage"),
			RestartPolicy: &api.RestartPolicy{Attempts: new(0), Mode: new(api.RestartPolicyModeFail)},
			EphemeralDisk: &api.EphemeralDisk{SizeMB: new(10)},
			Tasks: []*api.Task{{
				Name: "usage", Driver: driverName, Config: map[string]any{"usage": []any{question}},
				Resources: &api.Resources{CPU: new(1), MemoryMB: new(10)},
				LogConfig: &api.LogConfig{Disabled: new(true), MaxFiles: new(1), MaxFileSizeMB: new(1)},
			}},
		}},
	}
}

// write is for a call that Ctrl-C must not cut short, or nobody would know whether the job is there.
func (n *Nomad) write(ctx context.Context) (*api.WriteOptions, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), n.listLimit)
	return new(api.WriteOptions).WithContext(ctx), cancel
}

func (p *poll) submit(ctx context.Context) (eval string, err error) {
	options, cancel := p.write(ctx)
	defer cancel()
	reply, _, err := p.API.Jobs().Register(p.job, options)
	if err != nil {
		return "", p.Explain(err)
	}
	return reply.EvalID, nil
}

// remove is also tried after a submission that failed, as only its reply may have been lost.
func (p *poll) remove(ctx context.Context, submitted bool) error {
	options, cancel := p.write(ctx)
	defer cancel()
	if _, _, err := p.API.Jobs().Deregister(*p.job.ID, true, options); err != nil && submitted {
		return fmt.Errorf("the job that asked the nodes is still there (%s): run `nomad job stop -purge %s`", Cause(err), *p.job.ID)
	}
	return nil
}

// removeAbandoned removes the jobs of commands that were killed. What it cannot remove, the next command tries again.
func (p *poll) removeAbandoned(ctx context.Context) {
	jobs, _ := Ask(ctx, p.listLimit, api.QueryOptions{Prefix: usageJobPrefix}, p.API.Jobs().List)
	// The servers' own times are compared, as this machine's clock may be wrong.
	var newest int64
	for _, job := range jobs {
		newest = max(newest, job.SubmitTime)
	}
	for _, job := range jobs {
		ours := len(job.ID) == len(*p.job.ID) && job.Type == api.JobTypeSysbatch && job.Priority == usagePriority
		if ours && time.Duration(newest-job.SubmitTime) > MaxUsageWait {
			_, _, _ = p.API.Jobs().Deregister(job.ID, true, new(api.WriteOptions).WithContext(ctx))
		}
	}
}
