package client

import (
	"encoding/json"
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"
	"pgregory.net/rapid"

	"github.com/gpushare/gpushare/internal/cluster"
	"github.com/gpushare/gpushare/internal/jobspec"
	"github.com/gpushare/gpushare/internal/nomadplugin"
)

func init() {
	// A -rapid.seed on the command line is parsed later, and wins.
	_ = flag.Set("rapid.seed", "1")
}

func TestMistakesNameTheirFlags(t *testing.T) {
	run := []string{"true"}
	for want, q := range map[string]Request{
		"nothing to run":             {Kind: Run},
		"-memory = ":                 {Command: run, Memory: "6"},
		"-time = ":                   {Command: run, Time: "1:00:00"},
		"-count = 0":                 {Command: run, Count: "0"},
		"-cpu = ":                    {Command: run, CPU: "0.5"},
		"exported here":              {Command: run, Env: []string{"GPUSHARE_TEST_NOT_SET"}},
		"use -copy":                  {Command: run, Volumes: []string{"./data:/data"}},
		"must be UTF-8":              {Command: []string{"cat", "\xff"}},
		"under 128 KiB":              {Command: []string{strings.Repeat("x", maxArg)}},
		`Nomad would change "/${x}"`: {Command: run, Dir: "/${x}"},
		`change "a b"`:               {Command: run, Name: "a b"},
		"cannot reach a notebook":    {Kind: Notebook, Network: "none"},
	} {
		_, err := q.Check()
		must.ErrorContains(t, err, want)
	}
}

// The jobspec is read twice: as a file, and then each string of its config as a template, by Nomad's client.
func TestAnyArgumentSurvivesBothReadings(t *testing.T) {
	pieces := rapid.SampledFrom([]string{"$", "%", "{", "}", `"`, `\`, "\n", "\r", "a", " ", "+", "24", "e\u0301", "é", "GPUSHARE_CARDS", "\u2028", "\ufeff"})
	rapid.Check(t, func(t *rapid.T) {
		arg := strings.Join(rapid.SliceOf(pieces).Draw(t, "pieces"), "")
		j, err := Request{Kind: Run, Command: []string{"echo", arg}}.Check()
		must.NoError(t, err)
		file, problems := hclsyntax.ParseConfig([]byte(j.HCL("default")), "job.hcl", hcl.InitialPos)
		must.False(t, problems.HasErrors(), must.Sprint(problems))
		var got string
		_ = hclsyntax.VisitAll(file.Body.(*hclsyntax.Body), func(node hclsyntax.Node) hcl.Diagnostics {
			if a, ok := node.(*hclsyntax.Attribute); ok && (a.Name == "args" || a.Name == "argv") {
				list, _ := a.Expr.Value(nil)
				// Nomad's client puts no string at the start of a file, where a byte order mark would be dropped.
				template, _ := hclsyntax.ParseTemplate([]byte("x"+list.AsValueSlice()[list.LengthInt()-1].AsString()), "", hcl.InitialPos)
				value, _ := template.Value(nil)
				if got = value.AsString()[1:]; a.Name == "argv" {
					got, err = url.PathUnescape(got)
				}
			}
			return nil
		})
		must.NoError(t, err)
		must.Eq(t, arg, got)
	})
}

func TestCopyRefusesWhatTheNodeWould(t *testing.T) {
	pack := func(files map[string]int64, paths ...string) (*Job, error) {
		t.Chdir(t.TempDir())
		for name, size := range files {
			must.NoError(t, os.MkdirAll(filepath.Dir(name), 0o755))
			must.NoError(t, os.WriteFile(name, nil, 0o644))
			must.NoError(t, os.Truncate(name, size))
		}
		j := &Job{Request: Request{Copy: paths}}
		_, err := j.Pack()
		return j, err
	}
	j, err := pack(map[string]int64{"zeros": jobspec.MaxUnpacked}, ".")
	must.NoError(t, err)
	_, mistakes := jobspec.Preview(map[string]any{"command": "true", "session": map[string]any{"files": j.files}}, nomadplugin.Task{}, nil)
	must.SliceEmpty(t, mistakes)
	_, err = pack(map[string]int64{"zeros": 1 << 40}, ".")
	must.ErrorIs(t, err, errTooLarge)
	_, err = pack(map[string]int64{strings.Repeat("d/", 250) + "f": 0}, ".")
	must.ErrorIs(t, err, errTooLarge)
	_, err = pack(map[string]int64{"a/lib/x": 1, "b/lib/y": 1}, "a", "b")
	must.NoError(t, err)
	_, err = pack(map[string]int64{"a/x": 1, "b/x": 1}, "a", "b")
	must.ErrorContains(t, err, `-copy b: an earlier -copy already brings "x"`)
	_, err = pack(nil, "nowhere")
	must.EqError(t, err, "-copy nowhere: no such file or directory")
}

type silent struct{}

func (silent) Say(string)    {}
func (silent) Status(string) {}

func TestAPlainReadNeverGivesAnErrorAsOutput(t *testing.T) {
	for _, size := range []int{0, 100, bulk/4 - 3, bulk} {
		next, got := allButTheEnd(strings.NewReader(strings.Repeat(".", size)+"rpc error: EOF")), ""
		for data, err := next(); err == nil; data, err = next() {
			got += string(data)
		}
		must.Eq(t, "", strings.Trim(got, "."))
		must.GreaterEq(t, size-bulk/4, len(got))
	}
}

// A real Nomad removes a log file only after a gigabyte.
func TestAStreamKnowsWhenNomadRemovedUnreadOutput(t *testing.T) {
	var files map[string]string
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var answer any
		if strings.Contains(r.URL.Path, "/ls/") {
			var list []api.AllocFileInfo
			for name, text := range files {
				list = append(list, api.AllocFileInfo{Name: name, Size: int64(len(text))})
			}
			answer = list
		} else {
			offset, _ := strconv.Atoi(r.FormValue("offset"))
			answer = api.StreamFrame{Data: []byte(files[path.Base(r.FormValue("path"))][offset:])}
		}
		must.NoError(t, json.NewEncoder(w).Encode(answer))
	}))
	defer server.Close()
	t.Setenv("NOMAD_ADDR", server.URL)
	nomad, err := cluster.Connect()
	must.NoError(t, err)

	var out strings.Builder
	s := &Session{nomad: nomad, ui: silent{}, alloc: &api.AllocationListStub{ID: "a"}, streams: []stream{{name: "stdout", to: &out}}}
	for i, step := range []struct {
		files map[string]string
		want  string
		lost  bool
	}{
		{map[string]string{"main.stdout.0": "a", "main.stderr.0": "?"}, "a", false},
		{map[string]string{"main.stdout.0": "ab", "main.stdout.1": "c", "main.stdout.2": ""}, "abc", false},
		{map[string]string{"main.stdout.1": "c", "main.stdout.2": "d"}, "abcd", false},
		{map[string]string{"main.stdout.9": "e", "main.stdout.10": "f"}, "abcdef", true},
	} {
		files = step.files
		_, err := s.copyLogs(t.Context())
		must.NoError(t, err)
		must.Eq(t, fmt.Sprint(step.want, step.lost), fmt.Sprint(out.String(), s.streams[0].lost), must.Sprint(i))
	}
}
