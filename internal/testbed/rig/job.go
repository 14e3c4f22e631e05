package rig

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/hashicorp/nomad/api"
)

// TaskName is the name of a Job's one task.
const TaskName = "work"

// Job is a job of one task, which Nomad neither restarts nor reschedules.
type Job struct {
	// Name gets a number added, unless Exact is set.
	Name  string
	Exact bool
	// Type defaults to "batch", and Driver to "gpushare".
	Type, Driver string

	// The task runs the simulated workload's Steps, split at spaces, or a Shell script, or what Config says.
	Steps, Shell string
	// RAM defaults to 128 MiB, and Count to one allocation.
	RAM, Count int

	// These are more HCL for each block. Restart replaces the default.
	Config, Resources, Task, Group, Job, Restart string
}

const jobHCL = `job %q {
  type = %q
  %s
  group "group" {
    count = %d
    restart {
      %s
    }
    reschedule {
      attempts  = 0
      unlimited = false
    }
    %s
    task %q {
      driver = %q
      config {
        %s
      }
      resources {
        memory = %d
        %s
      }
      %s
    }
  }
}
`

// Quote writes an HCL string that Nomad passes on as it is.
func Quote(text string) string {
	// One level of escaping is for the job file, and the client's own pass leaves unknown names alone.
	return strings.NewReplacer("${", "$${", "%{", "%%{").Replace(strconv.Quote(text))
}

// List writes an HCL list of strings.
func List(items ...string) string {
	quoted := make([]string, len(items))
	for i, item := range items {
		quoted[i] = Quote(item)
	}
	return "[" + strings.Join(quoted, ", ") + "]"
}

// Parse reads the job as `nomad job run` would, for this node's workload.
func (n *Node) Parse(j Job) (*api.Job, error) {
	const program = "command = %q\nargs = %s\n%s"
	switch {
	case j.Steps != "":
		j.Config = fmt.Sprintf(program, n.Sim.Workload(), List(strings.Fields(j.Steps)...), j.Config)
	case j.Shell != "":
		j.Config = fmt.Sprintf(program, "/bin/sh", List("-c", j.Shell), j.Config)
	}
	if !j.Exact {
		j.Name = n.Cluster.unique(cmp.Or(j.Name, "job"))
	}
	return n.Cluster.Parse(fmt.Sprintf(jobHCL,
		j.Name, cmp.Or(j.Type, "batch"), j.Job, cmp.Or(j.Count, 1), cmp.Or(j.Restart, "attempts = 0\nmode = \"fail\""), j.Group,
		TaskName, cmp.Or(j.Driver, "gpushare"), j.Config, cmp.Or(j.RAM, 128), j.Resources, j.Task), "")
}

// Submit runs the job on this node, and does not wait for it.
func (n *Node) Submit(ctx context.Context, j Job) (*Run, error) {
	job, err := n.Parse(j)
	if err != nil {
		return nil, err
	}
	return n.Cluster.Follow(job), n.Run(ctx, job)
}
