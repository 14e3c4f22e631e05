package main

import (
	"debug/elf"
	"errors"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// replaced matches the sonames that get a stand-in, and captures the start that their calls' names share.
var replaced = regexp.MustCompile(`^lib(cudart|cublas|cudnn|cudss|cufft|cufile|cupti|curand|cusolver|cusparse|cutensor|magma|nccl|nvrtc)(Lt)?\.so`)

// needs is what an environment's shared libraries import.
type needs struct {
	// sonames has only those that get a stand-in.
	sonames map[string]bool
	symbols []elf.ImportedSymbol
}

func findNeeds(prefix string) (needs, error) {
	found := needs{sonames: map[string]bool{}}
	err := filepath.WalkDir(prefix, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() || !strings.Contains(entry.Name(), ".so") {
			return err
		}
		library, err := elf.Open(path)
		if err != nil {
			return nil // a linker script, or another file with such a name
		}
		sonames, sonamesErr := library.ImportedLibraries()
		symbols, symbolsErr := library.ImportedSymbols()
		for _, soname := range slices.DeleteFunc(sonames, func(name string) bool { return !replaced.MatchString(name) }) {
			found.sonames[soname] = true
		}
		found.symbols = append(found.symbols, symbols...)
		return errors.Join(sonamesErr, symbolsErr, library.Close())
	})
	return found, err
}

// from lists the calls that are imported from a library, and their symbol version. NVIDIA's libraries have one version at most.
func (n needs) from(soname string) (calls []string, version string) {
	start := replaced.FindStringSubmatch(soname)[1]
	for _, symbol := range n.symbols {
		// Only a symbol with a version names its library.
		if symbol.Library == soname || symbol.Library == "" && strings.HasPrefix(strings.ToLower(symbol.Name), start) {
			calls, version = append(calls, symbol.Name), max(version, symbol.Version)
		}
	}
	slices.Sort(calls)
	return slices.Compact(calls), version
}
