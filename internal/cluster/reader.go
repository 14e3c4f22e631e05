package cluster

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"
	"golang.org/x/sync/errgroup"

	"github.com/gpushare/gpushare/internal/plural"
)

// parallel stays well below the 100 connections that an agent takes from one address.
const parallel = 32

// Reader keeps its connections and the jobs that it has read from one Read to the next.
type Reader struct {
	*Nomad
	// The limits are for any call but a list, and for a whole Read.
	callLimit, readLimit time.Duration
	// jobs are kept by evaluation, whose job never changes.
	jobs map[string]*api.Job
}

// NewReader connects as Connect does.
func NewReader() (*Reader, error) {
	nomad, err := Connect()
	if err != nil {
		return nil, err
	}
	return &Reader{Nomad: nomad, callLimit: 5 * time.Second, readLimit: 30 * time.Second}, nil
}

// survey is the work of one Read.
type survey struct {
	*Reader
	View
	lists
	knownJobs map[string]*api.Job
}

// Read fails only if Nomad tells it nothing. Whatever else goes wrong is said in the view.
func (r *Reader) Read(ctx context.Context) (View, error) {
	ctx, cancel := context.WithTimeout(ctx, r.readLimit)
	defer cancel()
	s := &survey{
		Reader: r, knownJobs: r.jobs,
		View: View{Time: time.Now(), Address: r.address, Notes: []string{}, Nodes: []*Node{}, Blocked: []Blocked{}},
	}
	if err := s.readLists(ctx); err != nil {
		return View{}, err
	}
	r.jobs = map[string]*api.Job{}
	s.addNodes()
	// The servers are asked first, so that nodes which hang cannot use up their time.
	s.addBlocked(ctx)
	tasks := s.findTasks(ctx)
	s.readReports(ctx, tasks)
	for _, t := range tasks {
		t.place()
	}
	s.finishNodes()
	if ctx.Err() != nil {
		s.lacks(outOfTime(r.readLimit))
	}
	return s.View, nil
}

// lacks notes why the view is not whole.
func (s *survey) lacks(note string) {
	s.Partial, s.Notes = true, append(s.Notes, note)
}

// Ask makes one call within a limit.
func Ask[T any](ctx context.Context, limit time.Duration, options api.QueryOptions, call func(*api.QueryOptions) (T, *api.QueryMeta, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	answer, _, err := call(options.WithContext(ctx))
	return answer, err
}

// each calls do for every item, so many at a time.
func each[T any](items []T, do func(int, T)) {
	var group errgroup.Group
	group.SetLimit(parallel)
	for i, item := range items {
		group.Go(func() error {
			do(i, item)
			return nil
		})
	}
	_ = group.Wait() // none fails
}

// jobSource is a way to get the job of an evaluation.
type jobSource struct {
	eval, namespace string
	get             func(*api.QueryOptions) (*api.Job, *api.QueryMeta, error)
}

// loadJobs fills s.jobs, with one call for each evaluation that the last Read did not know.
func (s *survey) loadJobs(ctx context.Context, sources []jobSource) {
	slices.SortFunc(sources, func(a, b jobSource) int { return strings.Compare(a.eval, b.eval) })
	sources = slices.CompactFunc(sources, func(a, b jobSource) bool { return a.eval == b.eval })
	jobs, errs := make([]*api.Job, len(sources)), make([]error, len(sources))
	each(sources, func(i int, source jobSource) {
		if jobs[i] = s.knownJobs[source.eval]; jobs[i] == nil {
			jobs[i], errs[i] = Ask(ctx, s.callLimit, api.QueryOptions{Namespace: source.namespace}, source.get)
		}
	})
	for i, source := range sources {
		if jobs[i] != nil {
			s.jobs[source.eval] = jobs[i]
		}
	}
	s.noteUnreadJobs(errs)
}

// noteUnreadJobs passes over jobs that were purged since they were listed.
func (s *survey) noteUnreadJobs(errs []error) {
	if errs = slices.DeleteFunc(errs, func(err error) bool { return err == nil || NotFound(err) }); len(errs) > 0 {
		s.lacks(fmt.Sprintf("%s could not be read, so tasks may be missing: %s.", plural.Count(len(errs), "job"), Cause(errs[0])))
	}
}
