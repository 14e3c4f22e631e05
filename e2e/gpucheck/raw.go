package main

// NVML's own answers, from which the simulated card can be corrected. A small C
// program asks, so that a call that hangs or crashes takes only that program with it.

import (
	"context"
	"debug/elf"
	_ "embed" // for the C source
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

//go:embed c/nvmlprobe.c
var probeSource string

const probeFile = "nvmlprobe"

func buildProbe(dir string) error {
	cc := exec.Command("cc", "-std=gnu11", "-O1", "-o", filepath.Join(dir, probeFile), "-x", "c", "-", "-ldl")
	cc.Stdin = strings.NewReader(probeSource)
	if output, err := cc.CombinedOutput(); err != nil {
		return fmt.Errorf("compiling the NVML probe: %w\n%s", err, output)
	}
	return nil
}

// answer is the part of the probe's lines that the checks read.
type answer struct {
	Call, With, Path string
	Missing          bool
	Value            json.RawMessage
}

// probe records the answers as a fact. With an error it still has those that came before.
func (s *session) probe(ctx context.Context) (answers []answer, err error) {
	p, err := s.spawn(exec.Command(filepath.Join(s.rig.KitDir, probeFile), s.library))
	if err != nil {
		return nil, err
	}
	err = p.wait(ctx)
	var lines []json.RawMessage
	for line := range strings.Lines(p.output()) {
		var a answer
		if json.Unmarshal([]byte(line), &a) == nil {
			answers, lines = append(answers, a), append(lines, json.RawMessage(line))
		} else if err != nil {
			err = fmt.Errorf("%w, at: %s", err, strings.TrimSpace(line))
		}
	}
	s.note("answers", lines)
	if err != nil {
		err = fmt.Errorf("after %d answers from NVML: %w", len(answers), err)
	}
	return answers, err
}

func (s *session) nvmlRaw(ctx context.Context) (string, error) {
	answers, err := s.probe(ctx)
	if len(answers) == 0 {
		return "", err
	}
	symbols, symbolsErr := nvmlSymbols(answers[0].Path)
	s.note("symbols", symbols)
	if err := errors.Join(err, symbolsErr); err != nil {
		return "", err
	}
	return judgeRaw(answers, len(symbols))
}

func judgeRaw(answers []answer, symbols int) (string, error) {
	var missing []string
	var open json.RawMessage
	for _, a := range answers {
		if a.With == "NVML used" {
			open = a.Value
		}
		if a.With == "NVML unloaded" && string(a.Value) != "[]" {
			return "", fmt.Errorf("NVML keeps %s open after its shutdown, so the driver would be in the way of a card's reset", a.Value)
		}
		if a.Missing && !slices.Contains(missing, a.Call) {
			missing = append(missing, a.Call)
		}
	}
	return fmt.Sprintf("%d answers from %s, which had %s open and none once shut down; it has %d functions, and lacks %v",
		len(answers), answers[0].Path, open, symbols, missing), nil
}

func (s *session) nvmlRawBusy(ctx context.Context) (string, error) {
	p, err := s.foreign(ctx, s.share())
	if err != nil {
		return "", err
	}
	s.note("pid", p.pid)
	s.note("asked_mib", s.share())
	answers, err := s.probe(ctx)
	return fmt.Sprintf("%d answers while pid %d held %s", len(answers), p.pid, s.share()), err
}

func nvmlSymbols(library string) (names []string, err error) {
	file, err := elf.Open(library)
	if err != nil {
		return nil, err
	}
	symbols, err := file.DynamicSymbols()
	for _, symbol := range symbols {
		if strings.HasPrefix(symbol.Name, "nvml") && symbol.Section != elf.SHN_UNDEF {
			names = append(names, symbol.Name)
		}
	}
	slices.Sort(names)
	return names, errors.Join(err, file.Close())
}
