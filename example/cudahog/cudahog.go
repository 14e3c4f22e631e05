// Package cudahog builds a small program that takes memory on a real NVIDIA
// card. It needs only a C compiler to build, and only NVIDIA's driver to run.
//
// Its arguments are steps of the simulated card's workload: use, try, free, busy,
// total, sleep, forever, await, touch, say, warn, stamp, env and exit. See
// docs/simulated-card.md. It uses the first visible card. Two steps are its own:
// count prints how many cards CUDA sees, and kernel compiles and runs a kernel.
//
// As there, the size in "use" is the process's total. CUDA does not say what its
// context costs, so the program allocates the size less Context, and NVML's
// figure differs by the error in that guess. The step "context SIZE" corrects it.
package cudahog

import (
	_ "embed" // for the C source
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/gpushare/gpushare/internal/size"
)

// Context is what the program takes its CUDA context to cost.
const Context size.MiB = 512

//go:embed c/cudahog.c
var source string

// Build compiles the program into dir, for any user to run, and returns its absolute path.
func Build(dir string) (string, error) {
	program, err := filepath.Abs(filepath.Join(dir, "cudahog"))
	if err != nil {
		return "", err
	}
	cc := exec.Command("cc", "-std=gnu11", "-O1", fmt.Sprintf("-DCONTEXT=%d", Context), "-o", program, "-x", "c", "-", "-ldl")
	cc.Stdin = strings.NewReader(source)
	if output, err := cc.CombinedOutput(); err != nil {
		return "", fmt.Errorf("compiling cudahog, which needs gcc: %w\n%s", err, output)
	}
	return program, os.Chmod(program, 0o755)
}
