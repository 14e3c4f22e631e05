package cudahog

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/shoenig/test/must"
)

// standIn builds the program, and returns a way to run it on testdata's libcuda.
func standIn(t *testing.T) func(steps string) *exec.Cmd {
	dir := t.TempDir()
	program, err := Build(dir)
	must.NoError(t, err)
	out, err := exec.Command("cc", "-shared", "-fPIC", "-o", filepath.Join(dir, "libcuda.so.1"), "testdata/libcuda.c").CombinedOutput()
	must.NoError(t, err, must.Sprint(string(out)))
	return func(steps string) *exec.Cmd {
		cmd := exec.CommandContext(t.Context(), program, strings.Fields(steps)...)
		cmd.Env = []string{"LD_LIBRARY_PATH=" + dir}
		return cmd
	}
}

func TestSteps(t *testing.T) {
	hog := standIn(t)
	for _, c := range []struct {
		name, steps, env, output string
		code                     int
	}{
		{name: "use leaves room for the context", steps: "use 2GiB", output: "+1536\n"},
		{name: "use grows and shrinks to a total", steps: "context 0MiB use 1GiB use 3GB use 1.5gib free", output: "+1024\n+2048\n-2048\n+512\n-512\n-1024\n"},
		{name: "a size within the context allocates nothing", steps: "use 100MiB total", output: "8192\n"},
		{name: "a full card ends it", steps: "use 9GiB say after", output: "cudahog: CUDA out of memory. Tried to allocate 8704 MiB.\n", code: 1},
		{name: "try keeps what was held", steps: "use 1GiB try 9GiB free", output: "+512\ncudahog: CUDA out of memory. Tried to allocate 8192 MiB.\n-512\n"},
		{name: "other errors are named", steps: "use 1GiB", env: "CUDA_VISIBLE_DEVICES=", output: "cudahog: cuInit: CUDA_ERROR_NO_DEVICE\n", code: 1},
		{name: "a kernel runs", steps: "count kernel", output: "cards 1\n+1\n-1\n"},
		{name: "a kernel's result is checked", steps: "kernel", env: "KERNELS_DO_NOTHING=1", output: "+1\n-1\ncudahog: the kernel wrote 0, not 42\n", code: 1},
		{name: "it works while it waits, if busy", steps: "busy 0 sleep 1ms say rested busy 50 sleep 200ms", output: "+1\nrested\nworking\n"},
		{name: "text steps", steps: "say a warn b sleep 1ms env A env B exit 7", env: "A=1", output: "a\nb\nA=1\nB is unset\n", code: 7},
		{name: "a size needs a unit", steps: "use 6", output: "cudahog: cannot read \"6\": write it like 3MiB\n", code: 2},
		{name: "a missing operand", steps: "await", output: "cudahog: await needs an operand\n", code: 2},
		{name: "an unknown step", steps: "dance", output: "cudahog: unknown step \"dance\"\n", code: 2},
	} {
		t.Run(c.name, func(t *testing.T) {
			cmd := hog(c.steps)
			cmd.Env = append(cmd.Env, c.env)
			out, _ := cmd.CombinedOutput() // the exit code is checked below
			must.Eq(t, c.output, string(out))
			must.Eq(t, c.code, cmd.ProcessState.ExitCode())
		})
	}
}

func TestOneProcessAwaitsAnother(t *testing.T) {
	hog, signal := standIn(t), filepath.Join(t.TempDir(), "signal")
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	must.NoError(t, err)
	waiter, toucher := hog("await "+signal+" stamp second"), hog("sleep 50ms stamp first touch "+signal)
	waiter.Stdout, toucher.Stdout = log, log
	must.NoError(t, waiter.Start())
	must.NoError(t, toucher.Run())
	must.NoError(t, waiter.Wait())
	must.NoError(t, log.Close())
	text, err := os.ReadFile(log.Name())
	must.NoError(t, err)
	must.RegexMatch(t, regexp.MustCompile(`^first \d{19}\nsecond \d{19}\n$`), string(text))
}
