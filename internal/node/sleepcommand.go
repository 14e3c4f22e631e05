package node

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gpushare/gpushare/internal/control"
)

// Sleep is `gpushare sleep`. It takes a job's id or name, either after "NAMESPACE/", or "" for all services.
func (n *Node) Sleep(job string) ([]control.Task, error) {
	var asked []*Task
	var namespaces, services []string
	for _, t := range n.allTasks() {
		v := t.view.Load()
		if v.Phase == ended {
			continue
		}
		prefix, id := v.Task.Namespace+"/", cmp.Or(v.Task.JobID, v.Task.Job)
		matches := slices.Contains([]string{id, v.Task.Job, prefix + id, prefix + v.Task.Job}, job)
		if matches {
			namespaces = append(namespaces, v.Task.Namespace)
		}
		if v.Job.Sleep == nil {
			continue
		}
		services = append(services, prefix+id)
		if matches || job == "" {
			asked = append(asked, t)
		}
	}
	slices.Sort(namespaces)
	slices.Sort(services)
	namespaces = slices.Compact(namespaces)
	choice := cmp.Or(strings.Join(slices.Compact(services), ", "), "none")
	switch {
	case job == "":
	case len(namespaces) == 0:
		return nil, fmt.Errorf("job %q has no gpushare task on this node; services that can sleep here: %s", job, choice)
	case len(namespaces) > 1:
		return nil, fmt.Errorf("job %q is in the namespaces %s: give it as NAMESPACE/JOB", job, strings.Join(namespaces, ", "))
	case len(asked) == 0:
		return nil, fmt.Errorf("job %q has no task with a `sleep` block on this node; services that can sleep here: %s", job, choice)
	}
	var tasks []control.Task
	for _, t := range asked {
		t.sleepAsked.Store(true)
		tasks = append(tasks, t.view.Load().who())
	}
	return tasks, nil
}
