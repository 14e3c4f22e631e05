package node

import (
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/gpushare/gpushare/internal/jobspec"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/proxy"
	"github.com/gpushare/gpushare/internal/size"
)

// This file draws an episode: every task, request and fault, before anything runs.

// plan is one episode. Its times count from the node's start.
type plan struct {
	*rand.Rand
	theme
	cards int
	// ofLimiter is the part of the tasks that want the limiter.
	ofLimiter                 float64
	hidesTypes, breaksLimiter bool
	tasks                     []*fakeTask
	faults                    []plannedFault
}

// plannedTask is a job, its program, and what Nomad does with it.
type plannedTask struct {
	id, jobID, alloc, name, allocDir string
	job                              Job
	behaviour                        behaviour
	// It arrives after arrivesAfter, and Nomad stops it stopAfter later, unless that is 0.
	arrivesAfter, stopAfter time.Duration
	// Its program grows after growAfter, then works for runFor in all its attempts. It outlives an error by diesAfter.
	growAfter, runFor, diesAfter time.Duration
	// stays is true of a program that never ends by itself.
	stays bool
	// wants is what a borrower uses, and savesFor how long the program takes to make way.
	wants    size.MiB
	savesFor time.Duration
	// A server gets this many requests, one every askEvery. With -1 they never stop.
	requests int
	askEvery time.Duration
	// Its image takes pullFor, unless the registry stalls.
	pullFor    time.Duration
	pullStalls bool
	// A guest is another driver's task, which Nomad puts on this card. One that crowds in is put there even if the card is booked.
	isGuest, crowdsIn bool
	card              int
	// heir replaces it, and arrives after its end. main is the task whose sidecar it is, and arrives after its start.
	heir, main, sidecar *fakeTask
}

func (f *plannedTask) token() string   { return "TOKEN_" + f.id }
func (f *plannedTask) sleeps() bool    { return f.job.Sleep != nil }
func (f *plannedTask) isService() bool { return f.stays && f.main == nil }

func (f *plannedTask) String() string {
	text := fmt.Sprintf("task %s (%s, %s", f.id, f.behaviour, f.ownSize())
	for _, trait := range []struct {
		has  bool
		text string
	}{
		{f.job.Auto, "auto"}, {f.wants > 0, fmt.Sprint("wants ", f.wants)}, {f.job.Request.Count > 1, "two cards"}, {f.isService(), "service"},
		{f.sleeps(), "sleeps"}, {f.isGuest, "guest"}, {f.isSpare(), "spare"}, {f.main != nil, "sidecar"}, {f.job.Preemptible, "preemptible"},
		{f.job.Priority != jobspec.DefaultPriority, fmt.Sprint("priority ", f.job.Priority)}, {f.job.Limiter, "limiter"},
	} {
		if trait.has {
			text += ", " + trait.text
		}
	}
	return text + ")"
}

// ownSize is the share that the job asks for. gpushare chooses anything above it.
func (f *plannedTask) ownSize() size.MiB {
	switch r := f.job.Request; {
	case f.job.Auto:
		return size.GiB
	case r.Memory > 0:
		return r.Memory
	case r.Fraction > 0:
		return size.MiB(r.Fraction * float64(fakeUsable))
	default:
		return fakeUsable / simRunsPerCard
	}
}

// A role makes a plain batch task into some kind of task.
type role func(*plan, *fakeTask)

// A theme brings together the roles whose rules meet. A role that it lists twice is drawn twice as often.
type theme struct {
	name               string
	mostCards, perCard int
	roles              []role
	// fault is in every episode of the theme.
	fault faultKind
}

var themes = []theme{
	{"crowd", simCards, 14, []role{
		batch, batch, batch, batch, batch, batch, batch, batch, rogue, rogue, rogue, rogue, bigBorrower, learner, learner, sleeper, updated, guestTask,
	}, ""},
	{"bursts", 1, 6, []role{rogue, rogue, batch, filler, bigBorrower}, ""},
	{"loans", 1, 5, []role{service, sleeper, bigBorrower, bigBorrower, learner, learner, greedyLearner, batch, batch}, ""},
	{"learned sizes", 1, 4, []role{service, learner, learner, greedyLearner}, ""},
	{"retries", 1, 3, []role{retryingBorrower, retryingBorrower, retryingBorrower, retryingBorrower, service, batch}, ""},
	{"small loans", 1, 5, []role{smallBorrower, smallBorrower, smallBorrower, restOfCard}, ""},
	{"guests", 1, 4, []role{guestTask, guestTask, guestTask, bigBorrower, bigBorrower, bigBorrower, learner, sleeper, batch}, ""},
	{"sleep", 2, 4, []role{sleeper, sleeper, sleeper, sleeper, sleeper, muteSleeper, trainer, service, batch, batch, filler}, ""},
	{"turns", 1, 5, []role{busySleeper, busySleeper, busySleeper, batch, batch}, ""},
	{"updates", 1, 4, []role{updated, updated, purged, purged, sleeper, batch, filler, filler, filler}, ""},
	{"sidecars", 1, 3, []role{withSidecar, withSidecar, withSidecar, withSidecar, service, batch}, ""},
	{"frozen", 1, 5, []role{trainer, trainer, bigBorrower, filler, filler, batch}, frozenSupervisors},
	{"spare", 2, 5, []role{
		spare(trainer), spare(trainer), spare(filler), spare(sleeper), spare(bigBorrower), spare(guestTask), guestTask, guestTask, service, sleeper, batch, filler,
	}, ""},
	{"blocked", 2, 4, []role{service, trainer, sleeper, bigBorrower, batch, batch}, blockedNVML},
}

// arrivalsLast is the time in which an episode's tasks arrive, and its faults begin.
const arrivalsLast = 10 * time.Second

func drawPlan(seed uint64, episode int) *plan {
	p := &plan{Rand: rand.New(rand.NewPCG(seed, uint64(episode))), theme: themes[episode%len(themes)]}
	p.cards, p.ofLimiter = 1+p.IntN(p.mostCards), oneOf(p, 0, 0.5, 1)
	p.hidesTypes, p.breaksLimiter = p.oneIn(10), p.oneIn(20)
	for range p.cards * p.perCard {
		f := p.newTask()
		oneOf(p, p.roles...)(p, f)
		p.tasks = append(p.tasks, f)
	}
	p.drawFaults()
	return p
}

func oneOf[T any](p *plan, choices ...T) T { return choices[p.IntN(len(choices))] }

func (p *plan) oneIn(n int) bool { return p.IntN(n) == 0 }

func (p *plan) upTo(d time.Duration) time.Duration { return time.Duration(p.Int64N(int64(d))) }

func (p *plan) newTask() *fakeTask {
	id := fmt.Sprint(len(p.tasks))
	return &fakeTask{plannedTask: plannedTask{
		id: id, jobID: id, alloc: id, name: "work", behaviour: honest, arrivesAfter: p.upTo(arrivalsLast), savesFor: p.upTo(3 * time.Second),
		growAfter: p.upTo(time.Second), runFor: 200*time.Millisecond + p.upTo(3*time.Second), diesAfter: oneOf(p, 0, 0, p.upTo(8*time.Second)),
		job: Job{
			Command: "program", Request: ledger.Request{Pool: model.DefaultPool, Count: 1}, Retries: simRetries, Owner: oneOf(p, "a", "a", "a", "b", "c", id),
			Priority: jobspec.DefaultPriority, YieldTimeout: simYieldTimeout, Limiter: p.Float64() < p.ofLimiter, AllocationWait: 2 * time.Second,
		},
	}}
}

// relative is another task of the same job, as it has been drawn so far.
func relative(f *fakeTask, suffix string) *fakeTask {
	other := &fakeTask{plannedTask: f.plannedTask}
	other.id, other.stopAfter = f.id+"-"+suffix, 0
	return other
}

func (p *plan) memory(f *fakeTask, choices ...size.MiB) { f.job.Request.Memory = oneOf(p, choices...) }

// early makes it likely that the task is there when others come.
func early(f *fakeTask) { f.arrivesAfter /= 3 }

func batch(p *plan, f *fakeTask) {
	switch r := &f.job.Request; p.IntN(6) {
	case 0:
		r.Fraction = 0.125
	case 1, 2:
		r.Memory = 1024 + size.MiB(p.IntN(8000))
	case 3:
		r.Count, r.Fraction = min(p.cards, oneOf(p, 1, 1, 2)), oneOf(p, 0.25, 0.25, 0.5, 1)
	}
	f.job.Priority, f.job.Preemptible = oneOf(p, 20, 50, 50, 50, 50, 50, 50, 80), p.oneIn(5)
	if p.oneIn(16) {
		f.stopAfter = p.upTo(5 * time.Second)
	}
}

// spare gives a task spare devices.
func spare(r role) role {
	return func(p *plan, f *fakeTask) {
		r(p, f)
		f.job.Request.Spare, f.job.Preemptible = true, true
	}
}

func rogue(p *plan, f *fakeTask) {
	batch(p, f)
	if f.behaviour = oneOf(p, careless, hog, hog, greedy, liar); f.behaviour == hog {
		f.runFor += p.upTo(10 * time.Second)
	}
}

// filler needs much of a card, and may take a while to use it.
func filler(p *plan, f *fakeTask) {
	p.memory(f, 12000, 12000, 16000, fakeUsable)
	f.growAfter, f.job.Priority, f.job.Preemptible = p.upTo(5*time.Second), oneOf(p, 50, 50, 60, 90), p.oneIn(4)
}

// restOfCard is booked early beside a few borrowers, and is used late.
func restOfCard(p *plan, f *fakeTask) {
	early(f)
	p.memory(f, 12000, 12000, 16000)
	f.growAfter = 4*time.Second + p.upTo(6*time.Second)
}

func service(p *plan, f *fakeTask) {
	early(f)
	p.memory(f, 2000, 6000, 12000, 12000)
	f.stays, f.job.Priority = true, oneOf(p, 50, 50, 50, 80)
}

func trainer(p *plan, f *fakeTask) {
	service(p, f)
	f.job.Preemptible, f.job.Priority = true, oneOf(p, 20, 20, 50)
}

func sleeper(p *plan, f *fakeTask) {
	service(p, f)
	p.memory(f, 4000, 10000, 10000, 16000, 16000)
	f.behaviour, f.job.Sleep = server, &proxy.Config{After: 3 * time.Second, WakeTimeout: 2 * time.Minute}
	f.requests, f.askEvery = oneOf(p, 0, 1, 1, 2, -1), 2*time.Second+p.upTo(8*time.Second)
}

func busySleeper(p *plan, f *fakeTask) {
	sleeper(p, f)
	p.memory(f, 10000, 10000, 16000)
	f.requests, f.askEvery = -1, 400*time.Millisecond+p.upTo(time.Second)
}

func muteSleeper(p *plan, f *fakeTask) {
	sleeper(p, f)
	f.behaviour, f.requests = mute, 0
}

func bigBorrower(p *plan, f *fakeTask) {
	f.behaviour, f.job.Request.Memory, f.job.Request.Max = borrower, 4000, 20000
	f.wants, f.runFor = oneOf(p, 10000, 15000, 18000, 1024+size.MiB(p.IntN(14000))), f.runFor+p.upTo(8*time.Second)
	if f.stays = p.oneIn(6); p.oneIn(2) {
		early(f)
	}
}

func retryingBorrower(p *plan, f *fakeTask) {
	bigBorrower(p, f)
	f.behaviour, f.wants, f.stays, f.arrivesAfter = retrier, oneOf[size.MiB](p, 16000, 16000, 13000), false, p.upTo(time.Second)
}

func smallBorrower(p *plan, f *fakeTask) {
	bigBorrower(p, f)
	f.wants, f.stays = 4000+simConfig.Watchdog.Tolerance-size.MiB(p.IntN(50)), p.oneIn(2)
	early(f)
}

const learnedJob = "learned"

func learner(p *plan, f *fakeTask) {
	f.behaviour, f.jobID, f.job.Auto, f.job.Request.Max = borrower, learnedJob, true, jobspec.AnyCard
	if f.wants = 11000; p.cards > 1 {
		f.wants = oneOf[size.MiB](p, 2000, 2100, 2200, 2300, 9000)
	}
}

func greedyLearner(p *plan, f *fakeTask) {
	f.behaviour, f.job.Auto, f.job.Request.Max = oneOf(p, greedy, finder), true, jobspec.AnyCard
	if f.behaviour == finder {
		f.wants, f.runFor = oneOf[size.MiB](p, 0, 800), 4*time.Second
	}
}

func guestTask(p *plan, f *fakeTask) {
	p.memory(f, 4*size.GiB, 12*size.GiB, 12*size.GiB)
	f.isGuest, f.crowdsIn, f.card, f.job.Limiter, f.job.Owner = true, p.oneIn(5), p.IntN(p.cards), false, ""
	f.stays, f.growAfter = p.oneIn(4), oneOf(p, 0, p.upTo(5*time.Second))
}

// updated is a rolling update: Nomad stops the task, and starts its replacement a moment later.
func updated(p *plan, f *fakeTask) {
	early(f)
	f.job.Request.Fraction, f.job.Keep = oneOf(p, 0.25, 0.5, 1), new(5*time.Second)
	heir := relative(f, "heir")
	heir.alloc, heir.arrivesAfter = heir.id, p.upTo(4*time.Second)
	switch p.IntN(6) {
	case 0:
		heir.job.Request.Fraction = 0.6
	case 1, 2, 3:
		heir.job.Image, heir.pullFor, heir.pullStalls = "example/new", time.Second+p.upTo(7*time.Second), p.oneIn(2)
	}
	f.heir, f.stays, f.stopAfter = heir, true, time.Second+p.upTo(5*time.Second)
}

// purged keeps its share for a replacement that never comes.
func purged(p *plan, f *fakeTask) {
	oneOf[role](p, service, trainer, trainer)(p, f)
	p.memory(f, 12000, fakeUsable)
	f.job.Keep, f.stopAfter = new(30*24*time.Hour), time.Second+p.upTo(3*time.Second)
}

func withSidecar(p *plan, f *fakeTask) {
	early(f)
	main := relative(f, "main")
	main.sidecar, main.arrivesAfter, main.job.Request.Fraction = f, time.Second+p.upTo(3*time.Second), 0.5
	f.main, f.name, f.stays, f.job.Request.Fraction = main, "side", true, oneOf(p, 0.125, 0.4, 0.4)
}
