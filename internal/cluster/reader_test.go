package cluster

import (
	"crypto/tls"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/size"
)

// fakeNomad stands in where real agents cannot: a hundred nodes, and answers that are broken.
// Its nodes have one card each, and its allocations are named "node.task".
type fakeNomad struct {
	nodes, tasks int
	// sibling is another task in every group.
	sibling string
	report  func(w http.ResponseWriter, r *http.Request, node string)

	mu    sync.Mutex
	calls map[string]int
}

func (f *fakeNomad) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	path, id := filepath.Split(r.URL.Path)
	f.mu.Lock()
	f.calls[path]++
	f.mu.Unlock()
	var nodes []api.NodeListStub
	var allocs []api.AllocationListStub
	for i := 0; path == "/v1/" && i < f.nodes; i++ {
		name := fmt.Sprintf("n%03d", i)
		nodes = append(nodes, api.NodeListStub{ID: name, Name: name, Status: "ready", Drivers: map[string]*api.DriverInfo{
			"gpushare": {Healthy: true, Attributes: map[string]string{"unique.gpushare.card.0.uuid": "GPU-" + name}},
		}})
		for task := range f.tasks {
			allocs = append(allocs, api.AllocationListStub{
				ID: fmt.Sprint(name, ".", task), EvalID: "eval", NodeID: name, TaskGroup: "group", TaskStates: map[string]*api.TaskState{"work": {State: "running"}},
			})
		}
	}
	var reply any
	switch {
	case path == "/v1/client/fs/readat/":
		f.report(w, r, strings.Split(id, ".")[0])
		return
	case path == "/v1/allocation/":
		group := api.NewTaskGroup("group", 1).AddTask(api.NewTask("work", "gpushare").SetConfig("gpu", []any{})).AddTask(api.NewTask(f.sibling, "exec"))
		reply = api.Allocation{Job: new(api.Job).AddTaskGroup(group)}
	case id == "self":
		reply = api.ACLToken{Type: "management"}
	case id == "nodes":
		reply = nodes
	case id == "allocations":
		reply = allocs
	}
	_ = json.NewEncoder(w).Encode(reply) // the reader may have left
}

func reportAt(when time.Time) func(http.ResponseWriter, *http.Request, string) {
	return func(w http.ResponseWriter, _ *http.Request, node string) {
		_ = json.NewEncoder(w).Encode(map[string]control.Now{"now": {State: "running", Share: new(size.GiB), Cards: []string{"GPU-" + node}, Time: when}})
	}
}

func hang(_ http.ResponseWriter, r *http.Request, _ string) { <-r.Context().Done() }

func readerOf(t *testing.T, address string) (*Reader, error) {
	t.Setenv("NOMAD_ADDR", address)
	return NewReader()
}

func (f *fakeNomad) start(t *testing.T) *Reader {
	f.calls = map[string]int{}
	server := httptest.NewServer(f)
	t.Cleanup(server.Close)
	r, err := readerOf(t, server.URL)
	must.NoError(t, err)
	return r
}

func read(t *testing.T, r *Reader) View {
	v, err := r.Read(t.Context())
	must.NoError(t, err)
	return v
}

func TestAHundredNodesAreReadSoManyAtATimeAndTheirJobOnce(t *testing.T) {
	var (
		mu         sync.Mutex
		open, most int
		full       = make(chan struct{})
		release    = sync.OnceFunc(func() { close(full) })
	)
	f := &fakeNomad{nodes: 100, tasks: 3, report: func(w http.ResponseWriter, r *http.Request, node string) {
		mu.Lock()
		open++
		if most = max(most, open); open == parallel {
			release()
		}
		mu.Unlock()
		select {
		case <-full:
		case <-r.Context().Done():
		}
		mu.Lock()
		open--
		mu.Unlock()
		reportAt(time.Now())(w, r, node)
	}}
	r := f.start(t)
	for range 2 {
		v := read(t, r)
		must.False(t, v.Partial)
		must.Len(t, 100, v.Nodes)
		for _, n := range v.Nodes {
			must.Eq(t, 3*size.GiB, n.Cards[0].Booked)
		}
	}
	must.Eq(t, parallel, most)
	must.Eq(t, 1, f.calls["/v1/allocation/"])
}

func TestANodeThatHangsCostsOneCallAndHidesNoOther(t *testing.T) {
	f := &fakeNomad{nodes: 2, tasks: 50, report: func(w http.ResponseWriter, r *http.Request, node string) {
		if node == "n000" {
			hang(w, r, node)
		}
		reportAt(time.Now())(w, r, node)
	}}
	r := f.start(t)
	r.callLimit = 2 * time.Second
	v := read(t, r)
	must.True(t, v.Partial)
	must.Eq(t, []string{nodeIsSilent(r.callLimit)}, v.Nodes[0].Problems)
	must.Len(t, 50, v.Nodes[0].Other)
	must.Eq(t, 50*size.GiB, v.Nodes[1].Cards[0].Booked)
	f.mu.Lock()
	defer f.mu.Unlock()
	must.Eq(t, 1+50, f.calls["/v1/client/fs/readat/"])
}

func TestAReadEndsOnTimeThoughEveryNodeHangs(t *testing.T) {
	r := (&fakeNomad{nodes: 100, tasks: 1, report: hang}).start(t)
	r.callLimit, r.readLimit = time.Hour, 2*time.Second
	v := read(t, r)
	must.Len(t, 100, v.Nodes)
	must.SliceContains(t, v.Notes, outOfTime(r.readLimit))
}

func TestAReportThatCannotBeTrustedIsNotCounted(t *testing.T) {
	reply := func(text string) func(http.ResponseWriter, *http.Request, string) {
		return func(w http.ResponseWriter, _ *http.Request, _ string) { fmt.Fprint(w, text) }
	}
	for name, c := range map[string]struct {
		nomad *fakeNomad
		want  string
	}{
		"old":               {&fakeNomad{report: reportAt(time.Now().Add(-time.Hour))}, reportsAreOld},
		"an older driver's": {&fakeNomad{report: reply(`{"version": 1}`)}, reportIsMissing},
		"torn":              {&fakeNomad{report: reply(`{"now": {`)}, reportIsMissing},
		"not written yet":   {&fakeNomad{report: reply("stat work.json: no such file or directory")}, reportIsMissing},
		"the job's own":     {&fakeNomad{report: reportAt(time.Now()), sibling: control.ReportFolder}, reportIsMissing},
		"out of reach":      {&fakeNomad{report: reply("No path to node")}, "No path to node"},
	} {
		t.Run(name, func(t *testing.T) {
			c.nomad.nodes, c.nomad.tasks = 1, 2
			n := read(t, c.nomad.start(t)).Nodes[0]
			must.Len(t, 1, n.Problems)
			must.StrContains(t, n.Problems[0], c.want)
			must.Eq(t, Unknown, n.Other[0].State)
			must.Eq(t, 0, n.Cards[0].Booked)
		})
	}
}

func TestASleepersReportMayBeOlderAndSaysThatItIsParked(t *testing.T) {
	nomad := &fakeNomad{nodes: 1, tasks: 1, report: func(w http.ResponseWriter, _ *http.Request, node string) {
		now := control.Now{State: control.Asleep, Parked: true, Cards: []string{"GPU-" + node}, Time: time.Now().Add(-staleAfter - time.Second)}
		_ = json.NewEncoder(w).Encode(map[string]control.Now{"now": now})
	}}
	asleep := read(t, nomad.start(t)).Nodes[0].Cards[0].Asleep
	must.Len(t, 1, asleep)
	must.True(t, asleep[0].Parked)
}

func TestAWrongAddressOrCertificateNamesWhatToSet(t *testing.T) {
	serve := func(handler http.Handler, secure *tls.Config) *httptest.Server {
		server := httptest.NewUnstartedServer(handler)
		server.Config.ErrorLog = log.New(io.Discard, "", 0)
		if server.TLS = secure; secure != nil {
			server.StartTLS()
		} else {
			server.Start()
		}
		t.Cleanup(server.Close)
		return server
	}
	answer := func(code int, text string) string {
		return serve(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { http.Error(w, text, code) }), nil).URL
	}
	nomad := &fakeNomad{calls: map[string]int{}}
	plain, secure, mutual := serve(nomad, nil), serve(nomad, &tls.Config{}), serve(nomad, &tls.Config{ClientAuth: tls.RequireAnyClientCert})
	silent := serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { hang(w, r, "") }), nil)
	ca := filepath.Join(t.TempDir(), "ca.pem")
	must.NoError(t, os.WriteFile(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: secure.Certificate().Raw}), 0o600))

	for _, c := range []struct{ address, ca, want string }{
		{secure.URL, ca, ""},
		{secure.URL, "", "Set NOMAD_CACERT"},
		{secure.URL, ca + ".gone", "cannot load the TLS files"},
		{mutual.URL, ca, "NOMAD_CLIENT_CERT"},
		{"http://" + secure.Listener.Addr().String(), "", "with https://"},
		{"https://" + plain.Listener.Addr().String(), "", "with http://"},
		{plain.Listener.Addr().String(), "", "NOMAD_ADDR is not a URL"},
		{"unix://" + ca + ".sock", "", "an agent that is running"},
		{strings.Replace(answer(200, "<html>"), "//", "//me:hunter2@", 1), "", "is not Nomad's API"},
		{answer(404, "nothing here"), "", "is not Nomad's API"},
		{answer(500, "No cluster leader"), "", "No cluster leader"},
		{silent.URL, "", "no answer within 10ms"},
	} {
		t.Setenv("NOMAD_CACERT", c.ca)
		r, err := readerOf(t, c.address)
		if err == nil {
			if c.address == silent.URL {
				r.listLimit = 10 * time.Millisecond
			}
			_, err = r.Read(t.Context())
		}
		if c.want == "" {
			must.NoError(t, err)
			continue
		}
		must.ErrorContains(t, err, c.want)
		must.StrNotContains(t, err.Error(), "hunter2")
	}
}
