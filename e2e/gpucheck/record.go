package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/opencontainers/cgroups"

	"github.com/gpushare/gpushare/internal/version"
)

type outcome string

const (
	pass outcome = "pass"
	fail outcome = "FAIL"
	skip outcome = "skip"
)

type result struct {
	Check     string  `json:"check"`
	Outcome   outcome `json:"outcome"`
	Detail    string  `json:"detail"`
	Seconds   float64 `json:"seconds"`
	Diagnosis string  `json:"diagnosis,omitempty"`
}

// record is one run, and the machine that it ran on.
type record struct {
	Version   string    `json:"gpushare"`
	Began     time.Time `json:"began"`
	Seconds   float64   `json:"seconds"`
	Simulated bool      `json:"simulated"`
	Kernel    string    `json:"kernel"`
	CgroupV2  bool      `json:"cgroup_v2"`
	Driver    string    `json:"nvidia_driver"`
	CUDA      string    `json:"cuda"`
	Cards     []string  `json:"cards"`
	Results   []result  `json:"results"`
}

func newRecord(simulated bool) record {
	kernel, _ := os.ReadFile("/proc/sys/kernel/osrelease") // only a label
	return record{
		Version: version.Number, Began: time.Now(), Simulated: simulated,
		Kernel: strings.TrimSpace(string(kernel)), CgroupV2: cgroups.IsCgroup2UnifiedMode(),
	}
}

func (r *record) describe(s *session) {
	r.Driver, r.CUDA = s.inventory.DriverVersion, s.inventory.CUDAVersion
	for _, c := range s.cards {
		r.Cards = append(r.Cards, fmt.Sprintf("%s, %s", c.Model, c.Total))
	}
}

func (r *record) count(o outcome) int {
	return len(slices.DeleteFunc(slices.Clone(r.Results), func(res result) bool { return res.Outcome != o }))
}

func (r *record) writeJSON(out io.Writer) error {
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	return encoder.Encode(r)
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
	fmt.Fprintf(table, "\n%d passed, %d failed and %d skipped, in %.0f s.\n", r.count(pass), r.count(fail), r.count(skip), r.Seconds)
	return table.Flush()
}

// diagnose gathers what could explain a failure, since the machine may be gone by the time that it is read.
func (s *session) diagnose() string {
	ctx, cancel := context.WithTimeout(context.Background(), 15*time.Second)
	defer cancel()
	var text strings.Builder
	section := func(title, body string) {
		lines := strings.Split(strings.TrimSpace(body), "\n")
		fmt.Fprintf(&text, "  -- %s\n", title)
		for _, line := range lines[max(0, len(lines)-30):] {
			fmt.Fprintf(&text, "     %.500s\n", line)
		}
	}
	command := func(program string, args ...string) {
		output, err := exec.CommandContext(ctx, program, args...).CombinedOutput()
		if err != nil {
			output = fmt.Appendln(output, err)
		}
		section(filepath.Base(program)+" "+args[0], string(output))
	}
	if !s.simulated {
		command("nvidia-smi", "--query-compute-apps=gpu_uuid,pid,process_name,used_memory", "--format=csv")
	}
	gpushare := filepath.Join(s.rig.PluginDir, "gpushare")
	if s.node == nil {
		command(gpushare, "doctor")
		return text.String()
	}
	for _, job := range s.jobs {
		allocs, err := job.Allocs(ctx)
		if len(allocs) == 0 {
			section("job "+job.ID, fmt.Sprint("no allocation: ", err))
		}
		// The first few stand for the rest.
		for _, a := range allocs[:min(2, len(allocs))] {
			section("job "+job.ID, a.String())
			section("its output", job.Output(a))
		}
	}
	command(gpushare, "status", "-state-dir", s.node.StateDir)
	if !s.sawDoctor {
		s.sawDoctor = true
		command(gpushare, "doctor", "-state-dir", s.node.StateDir, "-config", s.node.ConfigPath())
	}
	section("the agent's log", s.newTrouble())
	return text.String()
}

// newTrouble is the warnings, errors and verdicts that the agent has logged since the last call.
func (s *session) newTrouble() string {
	log, err := os.ReadFile(s.node.LogPath())
	if err != nil {
		return err.Error()
	}
	var trouble strings.Builder
	for line := range strings.Lines(string(log[s.logRead:])) {
		if !strings.Contains(line, "[DEBUG]") && !strings.Contains(line, "[INFO]") || strings.Contains(line, "verdict") || strings.Contains(line, "panic") {
			trouble.WriteString(line)
		}
	}
	s.logRead = len(log)
	return trouble.String()
}
