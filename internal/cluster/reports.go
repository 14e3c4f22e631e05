package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"path"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/control"
)

const (
	// MaxReport is many times the largest that the driver writes.
	MaxReport = 4 << 20
	// staleAfter is far above the 5 s between a report's updates, to allow for clocks that differ.
	staleAfter = time.Minute
	// firstReport is how long a task that has just started may be without one.
	firstReport = 10 * time.Second
)

var (
	errNoReport = errors.New("no report")
	errStale    = errors.New("an old report")
)

// readReports tries one task of each node before the rest, so that a node which hangs costs one call.
func (s *survey) readReports(ctx context.Context, tasks []*found) {
	type link struct {
		context.Context
		giveUp context.CancelCauseFunc
	}
	links := map[*Node]link{}
	var first, rest []*found
	for _, t := range tasks {
		if t.State != Unknown || !t.node.reachable() {
			continue
		}
		if _, met := links[t.node]; met {
			rest = append(rest, t)
			continue
		}
		ctx, giveUp := context.WithCancelCause(ctx)
		defer giveUp(nil)
		links[t.node], first = link{ctx, giveUp}, append(first, t)
	}
	for _, batch := range [][]*found{first, rest} {
		each(batch, func(_ int, t *found) {
			l := links[t.node]
			if t.unread = s.readReport(l, t); timedOut(t.unread) {
				l.giveUp(t.unread)
			}
		})
	}
	s.explainUnread(ctx, slices.Concat(first, rest))
}

// ReadReport returns up to limit bytes of the JSON of a task's report.
func (n *Nomad) ReadReport(ctx context.Context, namespace, alloc, task string, limit int64) ([]byte, error) {
	return n.readFile(ctx, namespace, alloc, path.Join(control.ReportFolder, control.ReportName(task)+".json"), "{", limit)
}

func (s *survey) readReport(ctx context.Context, t *found) error {
	if t.folderTaken {
		return errNoReport
	}
	ctx, cancel := context.WithTimeout(ctx, s.callLimit)
	defer cancel()
	text, err := s.ReadReport(ctx, t.Namespace, t.Alloc, t.Name, MaxReport)
	if err != nil {
		return err
	}
	var report struct{ Now *control.Now }
	if json.Unmarshal(text, &report) != nil || report.Now == nil {
		return errNoReport
	}
	now := report.Now
	age := time.Since(now.Time)
	if now.State == control.Asleep {
		age -= control.AsleepRefresh
	}
	if now.State != control.Ended && age > staleAfter {
		return errStale
	}
	t.State, t.Position, t.Reason, t.cards = now.State, now.Position, now.Reason, now.Cards
	t.Share, t.Used, t.Busy, t.Parked = now.Share, now.Used, now.Busy, now.Parked
	return nil
}

func (s *survey) explainUnread(ctx context.Context, tasks []*found) {
	namespaces := map[string]bool{}
	for _, t := range tasks {
		switch err := t.unread; {
		case err == nil:
		case Denied(err):
			namespaces[t.Namespace] = true
		case timedOut(err) && ctx.Err() != nil:
			// The view's own note says that time ran out.
		case timedOut(err):
			t.node.lacks(nodeIsSilent(s.callLimit))
		case errors.Is(err, errStale):
			t.node.lacks(reportsAreOld)
		case NoSuchFile(err) && t.mayBeWhole:
			t.State = control.Running
		case NoSuchFile(err) && time.Since(t.started) < firstReport:
			t.State = starting
		case errors.Is(err, errNoReport), NoSuchFile(err):
			t.node.lacks(reportIsMissing)
		default:
			t.node.lacks(nodeIsUnreachable(err))
		}
	}
	if len(namespaces) > 0 {
		s.lacks(noFileAccess(slices.Sorted(maps.Keys(namespaces))))
	}
}
