package node

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/gpu"
	"github.com/gpushare/gpushare/internal/image"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/proxy"
	"github.com/gpushare/gpushare/internal/size"
)

var (
	simSeed  = flag.Uint64("sim.seed", 1, "decides the simulation's tasks and faults")
	simTasks = flag.Int("sim.tasks", 2000, "how many tasks the simulation runs")
	simLog   = flag.Bool("sim.log", false, "print the faults and the node's log")
)

const (
	simCards   = 4
	simRetries = 3
	simStep    = 100 * time.Millisecond
	// simBacklog is how many tasks Nomad keeps on the node, which is about twice what fits.
	simBacklog = 28
	learnedJob = "learned"
	// simOwnerLimit is just above the largest request, and holds back the owner of half the tasks.
	simOwnerLimit = 2 * fakeTotal
)

var simConfig = Config{
	NVMLLibrary: "/none/libnvidia-ml.so.1", DevRoot: "/none", Reserved: fakeReserved, AllowHostNetwork: true,
	FairHalfLife: time.Minute, MaxYieldTimeout: time.Minute,
	Pools:    []model.Pool{{Name: model.DefaultPool, RunsPerCard: 4, Unit: model.UnitGiB, MaxPerOwner: simOwnerLimit}},
	Watchdog: enforcer.Config{Tolerance: 256, Grace: 3 * time.Second, UnreadableAfter: 2 * time.Second},
}

// simulation plays Nomad and bad luck against a whole node.
type simulation struct {
	*machine
	ctx    context.Context
	random *rand.Rand
	config Config
	log    hclog.Logger

	// driver is nil while there is none. next is closed and replaced when one is ready.
	driver *liveDriver
	next   chan struct{}
	// downFor is how long the agent stays away after the driver's next death.
	downFor time.Duration
	left    int
	faults  map[string]int
}

type liveDriver struct {
	*Node
	process *process
}

// Write takes the node's log, which must have no errors.
func (s *simulation) Write(line []byte) (int, error) {
	if bytes.Contains(line, []byte("[ERROR]")) {
		s.audit.t.Errorf("the node logged: %s", line)
	} else {
		s.audit.t.Logf("%s", line)
	}
	return len(line), nil
}

// within runs call as part of a process, and reports whether that lived to return from it.
func within(call func()) (returned bool) {
	var done sync.WaitGroup
	done.Go(func() {
		call()
		returned = true
	})
	done.Wait()
	return returned
}

// keepDriver starts one driver after another, with the guard in between.
func (s *simulation) keepDriver() {
	for s.ctx.Err() == nil {
		p := s.newProcess(s.ctx)
		within(func() {
			n, err := Open(p.ctx, s.config, p.host(), s.log, nil)
			s.mu.Lock()
			defer s.mu.Unlock()
			s.audit.require(err == nil, "the driver did not come up: %v", err)
			s.driver = &liveDriver{n, p}
			close(s.next)
			s.next = make(chan struct{})
		})
		<-p.ctx.Done()

		s.mu.Lock()
		downFor := s.downFor
		s.log.Info("the driver is dead", "for", downFor, "guard", s.standingBy)
		if s.driver = nil; s.standingBy {
			guard := s.newProcess(s.ctx)
			guard.isGuard, guard.since, s.actor, s.standingBy = true, time.Now(), guard, false
			go func() {
				defer guard.die()
				if err := watchWithoutDriver(guard.ctx, s.config, guard.host(), s.log); err != nil {
					s.log.Error("the guard did not come up", "error", err)
				}
			}()
		}
		s.mu.Unlock()
		select {
		case <-time.After(downFor):
		case <-s.ctx.Done():
		}
	}
}

// ask puts a call to each driver in turn, as Nomad does, until one has answered it.
func (s *simulation) ask(call func(context.Context, *Node) error) {
	for s.ctx.Err() == nil {
		s.mu.Lock()
		d, next := s.driver, s.next
		s.mu.Unlock()
		var err error
		if d != nil && within(func() { err = call(d.process.ctx, d.Node) }) && d.process.ctx.Err() == nil {
			if err != nil {
				s.log.Error("a call failed", "error", err)
			}
			return
		}
		select {
		case <-next:
		case <-s.ctx.Done():
		}
	}
}

func (s *simulation) upTo(d time.Duration) time.Duration {
	return time.Duration(s.random.Int64N(int64(d)))
}

func oneOf[T any](s *simulation, choices ...T) T { return choices[s.random.IntN(len(choices))] }

func (s *simulation) arrive(number int) {
	id := fmt.Sprint(number)
	f := &fakeTask{
		id:        id,
		behaviour: oneOf(s, honest, honest, honest, honest, honest, honest, honest, honest, honest, honest, careless, careless, hog, greedy, liar),
		growAfter: s.upTo(time.Second), runFor: 200*time.Millisecond + s.upTo(3*time.Second), diesAfter: oneOf(s, 0, 0, s.upTo(8*time.Second)),
	}
	if s.random.IntN(25) == 0 || f.behaviour == hog {
		f.runFor += s.upTo(20 * time.Second)
	}
	request := oneOf(s, ledger.Request{Count: 1}, ledger.Request{Count: 1}, ledger.Request{Count: 1}, ledger.Request{Count: 1, Fraction: 0.125},
		ledger.Request{Count: 1, Memory: 1024 + size.MiB(s.random.IntN(8000))}, ledger.Request{Count: 1 + s.random.IntN(4)/3, Fraction: oneOf(s, 0.25, 0.25, 0.5, 1)})
	request.Pool = model.DefaultPool
	stopAfter := oneOf(s, append(make([]time.Duration, 15), s.upTo(10*time.Second))...)

	f.job = Job{
		Command: "program", Request: request, Retries: simRetries, Owner: oneOf(s, "a", "a", "a", "b", "c", id),
		Priority: oneOf(s, 20, 50, 50, 50, 50, 50, 50, 80), Preemptible: s.random.IntN(5) == 0, YieldTimeout: 2 * time.Second,
	}
	f.savesFor = s.upTo(3 * time.Second)
	jobID := id
	switch kind := s.random.IntN(100); {
	case f.behaviour != honest:
	case kind < 10:
		f.behaviour, f.wants, f.job.Request.Max = borrower, 1024+size.MiB(s.random.IntN(14000)), 16*size.GiB
	case kind < 20:
		f.behaviour, f.wants, jobID = borrower, oneOf[size.MiB](s, 2000, 2100, 2200, 2300, 2400, 9000), learnedJob
		f.job.Auto, f.job.Request = true, ledger.Request{Pool: model.DefaultPool, Count: 1, Max: AnyCard}
	case kind < 23:
		f.behaviour, stopAfter = service, 20*time.Second+s.upTo(time.Minute)
		f.job.Sleep = &proxy.Config{After: 5 * time.Second, WakeTimeout: time.Minute}
		f.job.Request = ledger.Request{Pool: model.DefaultPool, Count: 1, Memory: oneOf[size.MiB](s, 4000, 8000, 16000)}
	case kind < 30:
		// A rolling update: Nomad stops it, and starts its replacement a moment later.
		f.job.Keep, f.job.Preemptible = new(5*time.Second), false
		f.heir = &fakeTask{id: id + "-heir", job: f.job, growAfter: f.growAfter, runFor: f.runFor}
		if kind == 29 { // a new version that asks for another size
			f.heir.job.Request = ledger.Request{Pool: model.DefaultPool, Count: 1, Fraction: 0.6}
		}
		f.runFor, f.heirAfter, stopAfter = time.Hour, s.upTo(4*time.Second), 5*time.Second+s.upTo(10*time.Second)
	}
	s.submit(f, jobID, stopAfter)
}

// submit needs the machine's lock.
func (s *simulation) submit(f *fakeTask, jobID string, stopAfter time.Duration) {
	s.tasks[keyOf(f.id)], s.live[f.id] = f, f
	s.left++
	go s.follow(nomadplugin.Task{ID: f.id, AllocID: f.id, Job: jobID, Name: "work"}, f.job, f, stopAfter)
}

// follow is Nomad's side of one task.
func (s *simulation) follow(task nomadplugin.Task, job Job, f *fakeTask, stopAfter time.Duration) {
	onTask := func(call func(context.Context, *Task) error) {
		s.ask(func(ctx context.Context, n *Node) error {
			if t := n.Task(task.ID); t != nil {
				return call(ctx, t)
			}
			return nil
		})
	}
	s.ask(func(_ context.Context, n *Node) error { return n.Start(task, job) })
	if stopAfter > 0 {
		defer time.AfterFunc(stopAfter, func() {
			s.mu.Lock()
			f.cancelled = true
			s.mu.Unlock()
			onTask(func(ctx context.Context, t *Task) error { return t.Stop(ctx, "", time.Second) })
		}).Stop()
	}
	exit := nomadplugin.Exit{Message: "the node lost the task"}
	onTask(func(ctx context.Context, t *Task) (err error) {
		exit, err = t.Wait(ctx)
		return err
	})
	onTask(func(ctx context.Context, t *Task) error { return t.Destroy(ctx) })
	time.Sleep(f.heirAfter)
	s.mu.Lock()
	defer s.mu.Unlock()
	if delete(s.live, f.id); f.heir != nil {
		s.submit(f.heir, task.Job, 0)
	}
	if s.left--; s.ctx.Err() == nil {
		s.audit.ended(f, exit)
	}
}

// later undoes a fault after up to this long, and at least half a second.
func (s *simulation) later(upTo time.Duration, undo func()) {
	time.AfterFunc(500*time.Millisecond+s.upTo(upTo), func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		undo()
	})
}

// strike starts one fault, and returns its name.
func (s *simulation) strike() string {
	c := oneOf(s, s.cards...)
	sound := c.err == nil && c.action == gpu.NoAction
	fail := func(err error, upTo time.Duration) {
		c.err, c.errAt = err, time.Now()
		s.later(upTo, func() { s.audit.noteTrouble(); c.err, c.errAt = nil, time.Now() })
	}
	switch kind := s.random.IntN(12); {
	case kind < 3 && c.foreign == 0:
		c.foreign, c.foreignAt = min(oneOf[size.MiB](s, 300, 900, 1900, 15000), fakeTotal-c.used()), time.Now()
		s.later(10*time.Second, func() { c.foreign, c.foreignAt = 0, time.Now() })
		return "a foreign program"
	case kind == 3 && sound:
		fail(errUnreadable, 25*time.Second)
		return "an unreadable card"
	case kind == 4 && sound:
		fail(gpu.ErrLost, 3*time.Second)
		return "a lost card"
	case kind == 5 && sound:
		c.action = gpu.Reset
		s.later(5*time.Second, func() { s.audit.noteTrouble(); c.action = gpu.NoAction })
		return "a card that needs a reset"
	case kind == 6 && !s.diskFull:
		s.diskFull = true
		s.later(5*time.Second, func() { s.diskFull = false })
		return "a full disk"
	case kind < 7 || s.driver == nil:
		return "none"
	case kind < 9:
		s.downFor = s.upTo(10 * time.Second)
		s.driver.process.die()
		return "a stopped agent"
	case kind < 11:
		s.downFor, s.driver.process.diesAtCall = s.upTo(2*time.Second), s.driver.process.calls+1+s.random.IntN(200)
		return "a driver killed at any call"
	default:
		s.downFor, s.driver.process.diesAfterKill = s.upTo(2*time.Second), true
		return "a driver killed as it stops a task"
	}
}

// TestSimulation runs a whole node on a fake machine and clock. The seed decides
// the tasks and faults, but not the order in which goroutines run.
func TestSimulation(t *testing.T) {
	config := simConfig
	config.StateDir = t.TempDir()
	config.Images = image.Options{Dir: filepath.Join(config.StateDir, "images"), MaxImageSize: 1}
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(context.Background())
		s := &simulation{
			machine: newMachine(simCards), ctx: ctx, random: rand.New(rand.NewPCG(*simSeed, 0)), config: config,
			next: make(chan struct{}), faults: map[string]int{},
		}
		s.audit = &audit{
			t: t, m: s.machine, booked: map[*fakeTask]bool{}, kept: map[*fakeTask]*keptShare{},
			burstSince: map[*fakeCard]time.Time{}, rerunAt: map[*fakeCard]time.Time{}, endings: map[string]int{}, yields: map[string]int{},
		}
		s.log = hclog.New(&hclog.LoggerOptions{Level: hclog.Error, Output: s})
		if *simLog {
			s.log.SetLevel(hclog.Info)
		}
		go s.keepDriver()
		// Every goroutine must end with its process.
		defer time.Sleep(time.Minute)
		defer cancel()

		began, arrived, lastEnd, ends := time.Now(), 0, time.Now(), 0
		for quiet := 0; quiet < 200 && !t.Failed(); {
			time.Sleep(simStep)
			synctest.Wait()
			s.mu.Lock()
			s.audit.step(s.left)
			if len(s.tasks)-s.left > ends {
				ends, lastEnd = len(s.tasks)-s.left, time.Now()
			}
			s.audit.require(time.Since(lastEnd) < 3*time.Minute, "%d tasks are stranded", s.left)
			for ; arrived < *simTasks && s.left < simBacklog; arrived++ {
				s.arrive(arrived)
			}
			for _, f := range s.live {
				// Not from s.random, as the order of a map would change all that follows.
				if f.behaviour == service && f.supervised && rand.IntN(60) == 0 {
					f.request()
				}
			}
			if s.left == 0 {
				quiet++
			} else if s.random.IntN(30) == 0 {
				fault := s.strike()
				s.faults[fault]++
				s.log.Info("fault", "kind", fault)
			}
			s.mu.Unlock()
		}

		s.mu.Lock()
		defer s.mu.Unlock()
		t.Logf("%d tasks in %s\nfaults: %v\nendings: %v\nyields: %v\n%d requests answered, longest wait %s",
			len(s.tasks), time.Since(began), s.faults, s.audit.endings, s.audit.yields, s.audit.answered, s.audit.longestWait)
		for _, cause := range []string{"asleep", "for a loan", "preempted", "recalled"} {
			must.Positive(t, s.audit.yields[cause], must.Sprint("no task yielded ", cause))
		}
		for _, ending := range []string{"finished", "finished in a rerun", "stopped for its excess", "stopped by Nomad", "out of memory by its own fault"} {
			must.Positive(t, s.audit.endings[ending], must.Sprint("no task ", ending))
		}
		must.Positive(t, s.audit.stoppedUnwatched)
		t.Logf("%d shares were kept until their heirs had them, and an owner was near its limit at %d grants", s.audit.inherited, s.audit.nearLimit)
		must.Positive(t, s.audit.inherited)
		must.Positive(t, s.audit.nearLimit)
		s.auditUsage(t, len(s.tasks))
	})
}
