package main

import (
	"slices"
	"testing"

	"github.com/shoenig/test/must"
)

func TestGPUCheckOnASimulatedGB10(t *testing.T) {
	t.Parallel()
	for name := range notOnUnified {
		must.True(t, slices.ContainsFunc(checks, func(c check) bool { return c.name == name }), must.Sprint("there is no check ", name))
	}
	r := newTrial(t, asItIs, "-simulated-gb10", "-only", "unified-memory,unified-share,rerun").finish(t, 0)
	r.has(t, "unified-memory", pass, "NVML lists 4,096 MiB, and MemAvailable fell by 4,096 MiB")
	r.has(t, "unified-share", pass, "was refused")
	r.has(t, "rerun", skip, "can hang")
}
