// Command simcudart makes the CUDA builds in a conda environment run on the simulated card.
// It gives the environment a stand-in libcudart, and an empty library for each that holds only kernels.
//
// Usage: simcudart HEADERS PREFIX
//
// HEADERS is the folder of cuda.h and cuda_runtime_api.h: CUDA 13's for builds of CUDA 13, and CUDA 12's for older ones.
package main

import (
	"embed"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

//go:embed c
var sources embed.FS

// runtimeVersions has what cudaRuntimeGetVersion answers, for each soname of libcudart.
var runtimeVersions = map[string]int{"libcudart.so.11.0": 11080, "libcudart.so.12": 12090, "libcudart.so.13": 13000}

func main() {
	if len(os.Args) != 3 {
		fmt.Fprintln(os.Stderr, "usage: simcudart HEADERS PREFIX")
		os.Exit(2)
	}
	if err := install(os.Args[1], os.Args[2]); err != nil {
		fmt.Fprintln(os.Stderr, "simcudart:", err)
		os.Exit(1)
	}
}

func install(headers, prefix string) error {
	if err := removeOriginals(prefix); err != nil {
		return err
	}
	needed, err := findNeeds(prefix)
	if err != nil {
		return err
	}
	scratch, err := os.MkdirTemp("", "simcudart")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(scratch) }()
	if err := os.CopyFS(scratch, sources); err != nil {
		return err
	}
	for soname := range needed.sonames {
		if err := build(filepath.Join(scratch, "c"), headers, filepath.Join(prefix, "lib", soname), needed); err != nil {
			return fmt.Errorf("building %s: %w", soname, err)
		}
	}
	return nil
}

// removeOriginals deletes the copies of NVIDIA's libraries that a package brings, as Ollama's does, and earlier stand-ins.
func removeOriginals(prefix string) error {
	return filepath.WalkDir(prefix, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && replaced.MatchString(entry.Name()) {
			return os.Remove(path)
		}
		return err
	})
}

// build writes a library that exports the calls that are needed of it. In a library of kernels, each succeeds and does nothing.
// In libcudart, a call that the sources lack says so and fails.
func build(sourceDir, headers, output string, needed needs) error {
	soname := filepath.Base(output)
	args := []string{"-shared", "-fPIC", "-O1", "-Wall", "-Wextra", "-Werror", "-Wl,-soname," + soname, "-o", output, "-xc", "-"}
	body := "return 0;"
	if version, ok := runtimeVersions[soname]; ok {
		body = `fprintf(stderr, "the stand-in libcudart lacks %s\n", __func__); return 801;`
		args = append(args, "-isystem", headers, fmt.Sprint("-DRUNTIME_VERSION=", version),
			filepath.Join(sourceDir, "cudart.c"), filepath.Join(sourceDir, "idle.c"), "-ldl", "-pthread")
	}

	calls, version := needed.from(soname)
	source := "#include <stdio.h>\n"
	for _, call := range calls {
		source += fmt.Sprintf("__attribute__((weak)) long %s(void) { %s }\n", call, body)
	}
	if version != "" {
		script := filepath.Join(sourceDir, "versions")
		if err := os.WriteFile(script, []byte(version+" { global: *; };\n"), 0o644); err != nil {
			return err
		}
		args = append(args, "-Wl,--version-script="+script)
	}
	cc := exec.Command("cc", args...)
	cc.Stdin, cc.Stderr = strings.NewReader(source), os.Stderr
	return cc.Run()
}
