package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/google/renameio/v2"
	"github.com/opencontainers/cgroups"

	"github.com/gpushare/gpushare/internal/version"
)

type outcome string

const (
	pass outcome = "pass"
	fail outcome = "FAIL"
	skip outcome = "skip"
)

// notRun starts the detail of a check that failed without a try.
const notRun = "not run: "

type result struct {
	Check     string                     `json:"check"`
	Outcome   outcome                    `json:"outcome"`
	Detail    string                     `json:"detail"`
	Seconds   float64                    `json:"seconds"`
	Diagnosis string                     `json:"diagnosis,omitempty"`
	Facts     map[string]json.RawMessage `json:"facts,omitempty"`
}

// record is one run, and the machine that it ran on.
type record struct {
	Version string    `json:"gpushare"`
	Began   time.Time `json:"began"`
	Seconds float64   `json:"seconds"`
	// Finished is false in the record of a run that was killed.
	Finished  bool     `json:"finished"`
	Simulated bool     `json:"simulated"`
	Kernel    string   `json:"kernel"`
	CgroupV2  bool     `json:"cgroup_v2"`
	Driver    string   `json:"nvidia_driver"`
	CUDA      string   `json:"cuda"`
	Cards     []string `json:"cards"`
	Results   []result `json:"results"`
}

func newRecord(simulated bool) *record {
	kernel, _ := os.ReadFile("/proc/sys/kernel/osrelease") // only a label
	return &record{
		Version: version.Number, Began: time.Now(), Simulated: simulated,
		Kernel: strings.TrimSpace(string(kernel)), CgroupV2: cgroups.IsCgroup2UnifiedMode(),
	}
}

func (r *record) update(s *session) *record {
	r.Seconds, r.Driver, r.CUDA, r.Cards = time.Since(r.Began).Seconds(), s.inventory.DriverVersion, s.inventory.CUDAVersion, nil
	for _, c := range s.cards {
		r.Cards = append(r.Cards, fmt.Sprintf("%s, %s", c.Model, c.Total))
	}
	return r
}

// note adds a fact to the current check's result, whatever its outcome.
func (s *session) note(name string, value any) {
	// Encoded now, so that one bad value cannot cost the whole record.
	encoded, err := json.Marshal(value)
	if err != nil {
		encoded = strconv.AppendQuote(nil, err.Error())
	}
	s.facts.Store(name, json.RawMessage(encoded))
}

func (s *session) takeFacts() map[string]json.RawMessage {
	facts := map[string]json.RawMessage{}
	for name, value := range s.facts.Range {
		facts[name.(string)] = value.(json.RawMessage)
	}
	s.facts.Clear()
	return facts
}

func (r *record) count(o outcome) int {
	return len(slices.DeleteFunc(slices.Clone(r.Results), func(res result) bool { return res.Outcome != o }))
}

// save replaces the file at once, so that a kill never leaves half a record.
func (r *record) save(path string) error {
	text, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	text = append(text, '\n')
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return os.WriteFile(path, text, 0o644) // /dev/null and its like must not be replaced
	}
	return renameio.WriteFile(path, text, 0o644, renameio.WithTempDir(filepath.Dir(path)))
}

func (r *record) writeTable(out io.Writer) error {
	cards := strings.Join(r.Cards, "; ")
	if r.Simulated {
		cards = "SIMULATED cards, which say nothing of a real one"
	}
	fmt.Fprintf(out, "\ngpushare %s on Linux %s, NVIDIA driver %s: %s\n\n", r.Version, r.Kernel, r.Driver, cards)
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, res := range r.Results {
		fmt.Fprintf(table, "%s\t%s\t%.240s\n", res.Outcome, res.Check, strings.Join(strings.Fields(res.Detail), " "))
	}
	fmt.Fprintf(table, "\n%d passed, %d failed or were not run, and %d skipped, in %.0f s.\n", r.count(pass), r.count(fail), r.count(skip), r.Seconds)
	return table.Flush()
}
