// Package testenv decides what a test does when the machine lacks something.
package testenv

import (
	"os"
	"testing"
)

// Missing skips the test, saying what it needs. Under `make test`, which
// provides everything and sets GPUSHARE_TEST_STRICT, it fails the test instead.
func Missing(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("GPUSHARE_TEST_STRICT") != "" {
		t.Fatalf("this test needs %s", what)
	}
	t.Skipf("SKIPPED: this test needs %s; `make test` provides it", what)
}

// Root is for tests that make cgroups, mounts or device nodes.
func Root(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		Missing(t, "root")
	}
}
