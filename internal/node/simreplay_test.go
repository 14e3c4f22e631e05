package node

import (
	"bytes"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// This file replays a ledger's calls. That gives the same orders, however the node's goroutines ran.

var simReplay = flag.String("sim.replay", "", "a trace for TestReplay to print the orders and the queue of")

// trace has one ledger's calls and orders, each a line of JSON. The node's lock guards it.
type trace struct{ lines [][]byte }

// excess is an entry of the one map whose keys JSON cannot have.
type excess struct {
	Task model.Task
	Size size.MiB
}

// tracedCard adds the one field that a card's JSON leaves out.
type tracedCard struct {
	model.Card
	Unconfirmed bool
}

func lineOf(call string, args ...any) []byte {
	line := []any{call}
	for _, arg := range args {
		var list []any
		switch arg := arg.(type) {
		case map[model.Task]size.MiB:
			for task, amount := range arg {
				list = append(list, excess{task, amount})
			}
		case []model.Card:
			for _, c := range arg {
				list = append(list, tracedCard{c, c.Unconfirmed})
			}
		default:
			line = append(line, arg)
			continue
		}
		line = append(line, list)
	}
	text, err := json.Marshal(line)
	if err != nil {
		panic(err)
	}
	return text
}

func (tr *trace) add(call string, args ...any) { tr.lines = append(tr.lines, lineOf(call, args...)) }

func simLedger() *ledger.Ledger {
	l := ledger.New(simConfig.Reserved)
	l.HalfLife, l.MaxKeep = simConfig.FairHalfLife, simConfig.MaxKeep
	return l
}

func decode(text []byte, into any) (err error) {
	switch into := into.(type) {
	case *map[model.Task]size.MiB:
		var list []excess
		*into, err = map[model.Task]size.MiB{}, json.Unmarshal(text, &list)
		for _, e := range list {
			(*into)[e.Task] = e.Size
		}
	case *[]model.Card:
		var list []tracedCard
		err = json.Unmarshal(text, &list)
		for _, c := range list {
			c.Card.Unconfirmed = c.Unconfirmed
			*into = append(*into, c.Card)
		}
	default:
		err = json.Unmarshal(text, into)
	}
	return err
}

// apply makes the call that a line stands for.
func apply(l *ledger.Ledger, line []byte) error {
	var parts []json.RawMessage
	if err := json.Unmarshal(line, &parts); err != nil || len(parts) == 0 {
		return fmt.Errorf("%s is no call", line)
	}
	method := reflect.ValueOf(l).MethodByName(strings.Trim(string(parts[0]), `"`))
	if !method.IsValid() || method.Type().NumIn() != len(parts)-1 {
		return fmt.Errorf("the trace has %s, and the replay has not", line)
	}
	var args []reflect.Value
	var err error
	for i, part := range parts[1:] {
		arg := reflect.New(method.Type().In(i))
		args, err = append(args, arg.Elem()), errors.Join(err, decode(part, arg.Interface()))
	}
	if err == nil {
		method.Call(args)
	}
	return err
}

// replay makes the calls on a new ledger, and fails at the first order that differs. Unless out is nil, it prints the orders and each new queue.
func (tr *trace) replay(out io.Writer) (orders int, _ error) {
	l, queue := simLedger(), ""
	var given [][]byte
	var now time.Time
	l.Trace = func(call string, args ...any) {
		switch call {
		case "Admit":
			now, _ = args[0].(time.Time)
		case "Order":
			given = append(given, lineOf(call, args...))
		}
	}
	for i, line := range tr.lines {
		if len(given) == 0 {
			if err := apply(l, line); err != nil {
				return orders, fmt.Errorf("line %d: %w", i+1, err)
			}
		} else if !bytes.Equal(given[0], line) {
			return orders, fmt.Errorf("line %d: the trace has %s, and the replay has %s", i+1, line, given[0])
		} else if given, orders = given[1:], orders+1; out != nil {
			_, _ = fmt.Fprintf(out, "%s %s\n", now.Format("04:05.000"), line)
		}
		if out != nil && len(given) == 0 && (bytes.HasPrefix(line, []byte(`["Admit"`)) || bytes.HasPrefix(line, []byte(`["Order"`))) {
			if text := describeQueue(l); text != queue {
				queue = text
				_, _ = fmt.Fprintf(out, "%s the queue is:\n%s", now.Format("04:05.000"), text)
			}
		}
	}
	if len(given) > 0 {
		return orders, fmt.Errorf("the replay has %s, and the trace has not", given[0])
	}
	return orders, nil
}

func describeQueue(l *ledger.Ledger) (text string) {
	for _, waiter := range l.Queue(everyone) {
		w := wait{Waiter: waiter}
		for _, h := range slices.DeleteFunc(w.Holds, func(h ledger.Hold) bool { return h.ID == "" }) {
			w.occupants = append(w.occupants, occupant{Hold: h})
		}
		text += fmt.Sprintf("  %d. %s of allocation %s needs %s of %v: %s\n", w.Place, w.ID, w.Task.Alloc, w.Share, w.Cards, w.reason())
	}
	return text
}

// auditReplay runs once the episode's goroutines have ended. If it has failed, each ledger's trace is left in a file.
func auditReplay(t *testing.T, traces []*trace, dir string, total tally) {
	t.Helper()
	for i, tr := range traces {
		orders, err := tr.replay(nil)
		if total["an order was replayed"] += orders; err != nil {
			t.Errorf("ledger %d does not replay: %v", i+1, err)
		}
	}
	for i := 0; i < len(traces) && t.Failed(); i++ {
		file, err := os.CreateTemp(dir, "gpushare-trace-*.jsonl")
		must.NoError(t, err)
		_, err = file.Write(bytes.Join(traces[i].lines, []byte("\n")))
		must.NoError(t, errors.Join(err, file.Close()))
		t.Logf("to replay ledger %d: -run 'TestReplay$' -sim.replay %s", i+1, file.Name())
	}
}

func TestReplay(t *testing.T) {
	if *simReplay == "" {
		t.Skip("-sim.replay names no trace")
	}
	text, err := os.ReadFile(*simReplay)
	must.NoError(t, err)
	_, err = (&trace{bytes.Split(bytes.TrimSpace(text), []byte("\n"))}).replay(os.Stdout)
	must.NoError(t, err)
}

func TestReplayFailsIfAnyLineOfATraceIsMissing(t *testing.T) {
	l, tr, now := simLedger(), &trace{}, time.Now()
	l.Trace = tr.add
	l.Configure([]model.Card{{Hardware: model.Hardware{UUID: "card"}, Usable: fakeUsable}}, nil)
	l.Observe("card", ledger.Pressure{}, 0, map[model.Task]size.MiB{{Name: "gone"}: 1}, now)
	for _, id := range []string{"first", "second"} {
		l.Set(ledger.Claim{ID: id, Request: ledger.Request{Count: 1, Fraction: 1}}, now)
	}
	l.Admit(now)
	l.End("first", 0, now)
	l.Admit(now)

	var printed strings.Builder
	orders, err := tr.replay(&printed)
	must.NoError(t, err)
	must.Eq(t, 2, orders)
	must.StrContains(t, printed.String(), `["Order","second"`)
	for i, line := range tr.lines {
		_, err := (&trace{slices.Concat(tr.lines[:i], tr.lines[i+1:])}).replay(nil)
		must.Error(t, err, must.Sprintf("without %s", line))
	}
}

func TestAReplayedLedgerMakesWayForAReservationAsTheFirstDid(t *testing.T) {
	l, replayed, tr, now := simLedger(), simLedger(), &trace{}, time.Now()
	l.Trace = tr.add
	l.Configure([]model.Card{{Hardware: model.Hardware{UUID: "card"}, Usable: fakeUsable}}, nil)
	l.Set(ledger.Claim{ID: "device", State: ledger.Reserved, Grant: ledger.Grant{Cards: []string{"card"}, Share: fakeUsable}}, now)
	// Only a ledger that has seen the memory linger goes on waiting for it.
	for _, p := range []ledger.Pressure{{Lingering: 4000}, {Excess: 4000}} {
		l.Observe("card", p, 4000, nil, now)
		l.Admit(now)
		must.True(t, l.MakingWay("device"))
	}
	for _, line := range tr.lines {
		must.NoError(t, apply(replayed, line))
	}
	must.True(t, replayed.MakingWay("device"))
}

func TestTheSeedDecidesAnEpisodesPlan(t *testing.T) {
	same := func(a, b *plan) bool {
		return reflect.DeepEqual([]any{a.cards, a.hidesTypes, a.breaksLimiter, a.tasks, a.faults}, []any{b.cards, b.hidesTypes, b.breaksLimiter, b.tasks, b.faults})
	}
	for episode := range themes {
		must.True(t, same(drawPlan(1, episode), drawPlan(1, episode)))
		must.False(t, same(drawPlan(1, episode), drawPlan(2, episode)))
	}
}
