package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/gpushare/gpushare/internal/testbed/rig"
	"github.com/gpushare/gpushare/internal/testbed/rig/lab"
)

// diagnose gathers what could explain a failure, since the machine may be gone by the time that it is read.
func (s *session) diagnose(ctx context.Context) string {
	text, err := bounded(context.WithoutCancel(ctx), diagnoseLimit, s.gather)
	if err != nil {
		return fmt.Sprintf("  -- no diagnosis: %v\n", err)
	}
	return text
}

func lastLines(text string, count int) string {
	lines := strings.Split(strings.TrimSpace(text), "\n")
	return strings.Join(lines[max(0, len(lines)-count):], "\n")
}

// gather leaves for last the programs that would hang with the card.
func (s *session) gather(ctx context.Context) (string, error) {
	var text strings.Builder
	section := func(title, body string) {
		fmt.Fprintf(&text, "  -- %s\n", title)
		for line := range strings.SplitSeq(lastLines(body, 30), "\n") {
			fmt.Fprintf(&text, "     %.500s\n", line)
		}
	}
	command := func(program string, args ...string) {
		output, err := s.outputOf(ctx, program, args...)
		if err != nil {
			output += err.Error()
		}
		section(filepath.Base(program)+" "+args[0], output)
	}
	for _, p := range s.processes {
		section(fmt.Sprint("the output of pid ", p.pid), p.output())
	}
	if len(s.cards) == 0 {
		return text.String(), nil
	}
	for _, job := range s.jobs {
		allocs, err := job.Allocs(ctx)
		if len(allocs) == 0 {
			section("job "+job.ID, fmt.Sprint("no allocation: ", err))
		}
		// Two stand for the rest, and those that failed say most.
		if failed := slices.DeleteFunc(slices.Clone(allocs), func(a rig.Alloc) bool { return !lab.Failed(a) }); len(failed) > 0 {
			allocs = failed
		}
		for _, a := range allocs[:min(2, len(allocs))] {
			section("job "+job.ID, a.String())
			section("its output", job.Output(a))
		}
	}
	if s.node != nil {
		section("the agent's log", s.newTrouble())
		gpushare := filepath.Join(s.rig.PluginDir, "gpushare")
		command(gpushare, "status", "-state-dir", s.node.StateDir)
		if !s.sawDoctor {
			s.sawDoctor = true
			command(gpushare, "doctor", "-state-dir", s.node.StateDir, "-config", s.node.ConfigPath())
		}
	}
	if !s.simulated {
		command("nvidia-smi", "--query-compute-apps=gpu_uuid,pid,process_name,used_memory", "--format=csv")
	}
	return text.String(), nil
}

var (
	troubleLine = regexp.MustCompile(`\[WARN\]|\[ERROR\]|verdict|panic`)
	// These come with every task, and would crowd out the rest.
	harmlessLine = regexp.MustCompile(`error creating task api socket|no handler registered for event`)
)

// newTrouble is the warnings, errors and verdicts that the agent has logged since the last call.
func (s *session) newTrouble() string {
	log, err := os.ReadFile(s.node.LogPath())
	if err != nil {
		return err.Error()
	}
	var trouble strings.Builder
	for line := range strings.Lines(string(log[s.logRead:])) {
		if troubleLine.MatchString(line) && !harmlessLine.MatchString(line) {
			trouble.WriteString(line)
		}
	}
	s.logRead = len(log)
	return trouble.String()
}
