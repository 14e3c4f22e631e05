package driver

import (
	"context"
	"errors"
	"time"

	"github.com/gpushare/gpushare/internal/node"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/usage"
)

// keptFor covers the calls that Nomad makes for a brief task after it has destroyed that task.
const keptFor = 10 * time.Second

var errNoProcess = errors.New("a task with a `usage` block has no process")

// question is a task with a `usage` block. It has no process, record or share, so it is no run, and ends with the driver.
type question struct {
	name    string
	started time.Time
	cancel  context.CancelFunc
	forget  func()
	// ended and exit may be read once done is closed.
	done  chan struct{}
	ended time.Time
	exit  nomadplugin.Exit
}

// ask may be repeated.
func (p *plugin) ask(n *node.Node, t nomadplugin.Task, query usage.Query) {
	ctx, cancel := context.WithCancel(context.Background())
	q := &question{name: t.Name, started: time.Now(), cancel: cancel, forget: func() { p.questions.Delete(t.ID) }, done: make(chan struct{})}
	if _, repeated := p.questions.LoadOrStore(t.ID, q); repeated {
		return
	}
	go func() {
		if err := n.AnswerUsage(ctx, t, query); err != nil {
			q.exit = nomadplugin.Exit{Code: 1, Message: err.Error()}
		}
		q.ended = time.Now()
		close(q.done)
	}()
}

func (q *question) Wait(ctx context.Context) (nomadplugin.Exit, error) {
	select {
	case <-q.done:
		return q.exit, nil
	case <-ctx.Done():
		return nomadplugin.Exit{}, ctx.Err()
	}
}

func (q *question) Stop(ctx context.Context, _ string, _ time.Duration) error {
	q.cancel()
	_, err := q.Wait(ctx)
	return err
}

func (q *question) Destroy(ctx context.Context) error {
	time.AfterFunc(keptFor, q.forget)
	return q.Stop(ctx, "", 0)
}

func (q *question) Inspect() nomadplugin.TaskStatus {
	status := nomadplugin.TaskStatus{Name: q.name, Started: q.started}
	select {
	case <-q.done:
		status.Ended, status.Exit = q.ended, q.exit
	default:
	}
	return status
}

func (*question) Claim()               {}
func (*question) Usage() sandbox.Usage { return sandbox.Usage{} }
func (*question) Signal(string) error  { return errNoProcess }

func (*question) Exec(context.Context, nomadplugin.Exec) (nomadplugin.Exit, error) {
	return nomadplugin.Exit{}, errNoProcess
}
