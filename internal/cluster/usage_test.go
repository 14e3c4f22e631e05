package cluster

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/usage"
)

// These are the cases that a real cluster is slow to bring about.
func TestUsageOfAnUntidyCluster(t *testing.T) {
	run := usage.Record{Key: usage.KeyOf("", time.Now()), Namespace: "default", Until: time.Now(), Outcome: usage.Failed}
	query := usage.Query{Since: time.Hour, By: "node"}
	alloc := func(id, node, name string) api.AllocationListStub {
		return api.AllocationListStub{ID: id, NodeID: node, NodeName: name, ClientStatus: api.AllocClientStatusComplete}
	}
	job := func(id, kind string, age time.Duration) api.JobListStub {
		return api.JobListStub{ID: usageJobPrefix + id, Type: kind, Priority: usagePriority, SubmitTime: int64(100*time.Hour - age)}
	}
	detected := map[string]*api.DriverInfo{driverName: {Detected: true, Healthy: true}}
	mux := http.NewServeMux()
	for pattern, reply := range map[string]any{
		"PUT /v1/jobs":           api.JobRegisterResponse{EvalID: "e"},
		"GET /v1/evaluation/e":   api.Evaluation{Status: api.EvalStatusComplete},
		"GET /v1/job/{id}/{all}": []any{alloc("wide", "1", "twin"), alloc("again", "1", "twin"), alloc("narrow", "2", "twin"), alloc("gone", "3", "c")},
		"GET /v1/jobs":           []any{job("killed000000", "sysbatch", time.Hour), job("running00000", "sysbatch", 0), job("report", "batch", time.Hour)},
		"GET /v1/nodes": []api.NodeListStub{
			{ID: "4", Name: "d", Status: "down", Drivers: detected}, {ID: "5", Name: "e", Status: "ready", Drain: true, Drivers: detected}, {ID: "6", Name: "no-gpu"},
		},
	} {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, _ *http.Request) { _ = json.NewEncoder(w).Encode(reply) })
	}
	mux.HandleFunc("GET /v1/client/fs/readat/{alloc}", func(w http.ResponseWriter, r *http.Request) {
		store := usage.New(usage.Options{StateDir: t.TempDir(), Live: func() []usage.Record { return []usage.Record{run} }})
		text, _ := store.Answer(r.Context(), query, "default", r.PathValue("alloc") == "wide")
		if r.PathValue("alloc") == "gone" {
			text = []byte("Unknown allocation")
		}
		_, _ = w.Write(text)
	})
	var (
		mu     sync.Mutex
		purged []string
	)
	mux.HandleFunc("DELETE /v1/job/{id}", func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		purged = append(purged, r.PathValue("id"))
		_, _ = w.Write([]byte("{}"))
	})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Nomad-Index", "1")
		w.Header().Set("X-Nomad-LastContact", "0")
		mux.ServeHTTP(w, r)
	}))
	defer server.Close()
	t.Setenv("NOMAD_ADDR", server.URL)
	t.Setenv("NOMAD_NAMESPACE", "")
	nomad, err := Connect()
	must.NoError(t, err)

	u, err := nomad.Usage(t.Context(), query, time.Minute)
	must.NoError(t, err)
	must.True(t, u.Partial)
	must.Eq(t, 2, u.Total.Runs)
	must.Eq(t, []string{"twin (1)", "twin (2)"}, []string{u.Rows[0].Node, u.Rows[1].Node})
	must.StrContains(t, strings.Join(u.Notes, "\n"), `Only namespace "default" is counted on twin (2)`)
	must.Len(t, 5, u.Nodes)
	for i, want := range []string{"Unknown allocation", "it is down", "it is draining"} {
		must.StrContains(t, u.Nodes[i].Problem, want)
	}
	must.Len(t, 2, purged)
	must.Eq(t, usageJobPrefix+"killed000000", purged[0])
}

func TestSumsArePartialIfOneNodeKeepsLessOfTheWindow(t *testing.T) {
	from := time.Now().AddDate(0, 0, -30)
	for later, partial := range map[time.Duration]bool{time.Second: false, 48 * time.Hour: true} {
		p := &poll{Nomad: &Nomad{}, sums: usage.NewSummary(usage.Query{From: from.AddDate(-1, 0, 0), By: "job"}), nodes: map[string]*UsageNode{
			"a": {Name: "a", Answered: true, shortened: true, from: from},
			"b": {Name: "b", Answered: true, shortened: true, from: from.Add(later)},
		}}
		u, err := p.result(time.Second)
		must.NoError(t, err)
		must.Eq(t, partial, u.Partial)
	}
}
