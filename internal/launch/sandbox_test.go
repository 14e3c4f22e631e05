package launch

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shoenig/test/must"
	"github.com/shoenig/test/wait"

	"github.com/gpushare/gpushare/internal/limiter"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/size"
)

func TestOnThisKernel(t *testing.T) {
	h := newHost(t)
	for name, test := range map[string]func(*testing.T){
		"the filter closes calls":         h.closedCalls,
		"the filter leaves calls open":    h.openCalls,
		"only its own card":               h.ownCard,
		"RAM and processes are limited":   h.limits,
		"root of an image":                h.imageRoot,
		"exec, NVML's list, and a stop":   h.runningTask,
		"the node's try of the limiter":   h.limiterTry,
		"the fronts are found":            h.frontsAreFound,
		"the front counts each kind":      h.kinds,
		"the front holds racing programs": h.race,
		"the front holds launches back":   h.turns,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t)
		})
	}
}

func (h host) closedCalls(t *testing.T) {
	const refused, unknown = ": Operation not permitted", ": Function not implemented"
	h.start(t, "grep -E '^(CapEff|NoNewPrivs|Seccomp):' /proc/self/status; PROBE setuid clone unshare keyctl family clone3 clock_settime inet").
		prints("CapEff:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2", "setuid"+refused, "clone"+refused, "unshare"+refused,
			"keyctl"+refused, "family"+refused, "clone3"+unknown, "clock_settime"+unknown, "inet: ok")
}

// The host is the measure, as a kernel may be built without NUMA.
func (h host) openCalls(t *testing.T) {
	const script = "PROBE get_mempolicy set_mempolicy mbind move_pages process_vm_readv pidfd_getfd personality spawn=2"
	onHost, err := exec.Command("sh", "-c", h.programs.Replace(script)).Output()
	must.NoError(t, err)
	h.start(t, script+"; cd /tmp; mkdir a; echo text >a/b; ln -s b a/c; mv a d; chmod 600 d/b; sync d/b; stat -Lc %a d/c; rm -r d").prints(string(onHost) + "600")
}

func (h host) ownCard(t *testing.T) {
	own, other := fmt.Sprint("/nvidia", h.cards[1].Minor), fmt.Sprint("/nvidia", h.cards[0].Minor)
	h.start(t, fmt.Sprintf("echo /dev/nvidia[0-9]*; PROBE %s %s; HOG count", h.DevRoot+own, h.DevRoot+other)).
		prints("/dev"+own, h.DevRoot+own+": No such device or address", h.DevRoot+other+": Operation not permitted", "cards 1")
}

func (h host) limits(t *testing.T) {
	exit, output := h.start(t, "exec PROBE spawn=40 spawn=40 fill=200").ends()
	must.Eq(t, "spawn=40: ok\nspawn=40: Resource temporarily unavailable\n", output)
	must.True(t, exit.OutOfRAM)
}

func (h host) imageRoot(t *testing.T) {
	h.start(t, "id -u; stat -c %u /own; chown 472 /own; stat -c %u /own", func(l *sandbox.Launch) {
		// The image has the host's programs, and one file of its own.
		l.Image = t.TempDir()
		must.NoError(t, os.Chmod(l.Image, 0o755))
		must.NoError(t, os.WriteFile(l.Image+"/own", nil, 0o600))
		for _, folder := range []string{"/usr", "/bin", "/lib", "/lib64"} {
			if _, err := os.Stat(folder); err == nil {
				l.Mounts = append([]sandbox.Mount{HostPath(folder)}, l.Mounts...)
			}
		}
		const id = sandbox.FirstJobID
		l.User = sandbox.User{Name: "job", UID: id, GID: id, Home: sandbox.Home, FirstID: id + 1, Inside: &sandbox.User{Name: "root", Home: "/root"}}
	}).prints("0", "0", "472")
}

func (h host) runningTask(t *testing.T) {
	// No other task takes this much.
	const held = 5000
	k := h.start(t, fmt.Sprintf("echo inside >/tmp/file; exec HOG use %dMiB forever", held))
	must.Wait(t, wait.InitialSuccess(wait.Timeout(5*time.Minute), wait.Gap(100*time.Millisecond), wait.BoolFunc(func() bool {
		listing, err := h.nvml.List(h.cards[1].UUID, false)
		must.NoError(t, err)
		for _, p := range listing.Processes {
			if cgroup, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", p.PID)); p.Used > held-500 && strings.Contains(string(cgroup), "gpushare-") {
				return true
			}
		}
		return false
	})))
	var said strings.Builder
	exit, err := k.Exec(t.Context(), sandbox.Exec{Command: []string{"sh", "-c", "test -t 0 && cat /tmp/file; exit 3"}, TTY: true, Stdin: strings.NewReader(""), Stdout: &said})
	must.NoError(t, err)
	must.Eq(t, 3, exit.Code)
	must.Eq(t, "inside\r\n", said.String())
	must.NoError(t, k.Stop(syscall.SIGTERM))
	exit, _ = k.ends()
	must.Eq(t, int(syscall.SIGTERM), exit.Signal)
}

func (h host) limiterTry(t *testing.T) { must.NoError(t, h.probe(t).TryLimiter(h.cards[0])) }

func (h host) limited(l *sandbox.Launch) {
	l.Limiter = &limiter.Terms{Cards: []string{h.cards[1].UUID}, Share: 4096, Limit: 4096, Total: 3328, Allowance: 768, Wait: time.Minute}
}

// With no environment, only the task's linker cache leads to the fronts.
func (h host) frontsAreFound(t *testing.T) {
	const share = "cuda free 3328 total 3328"
	h.start(t, "HOG info; env -i HOG via proc info kernel; env -i HOG nvml", h.limited).prints(share, "via proc", share, "nvml free 3328 total 4096 used 768")
}

func (h host) kinds(t *testing.T) {
	var script string
	var want []string
	for _, via := range []string{"symbol", "ptsz"} {
		script, want = script+"HOG via "+via, append(want, "via "+via)
		for kind := range strings.FieldsSeq("plain vmm pitch managed array array3d mipmap async pool graph captured") {
			script += fmt.Sprintf(" alloc %[1]s 4400MiB alloc %[1]s 2500MiB release", kind)
			want = append(want, kind+" 4400: 2", kind+" 2500: 0", "released")
		}
		script += ";"
	}
	h.start(t, script, h.limited).prints(want...)
}

func (h host) race(t *testing.T) {
	// Both have a context before either starts, and each holds what it has won until the other is done too.
	const racer = "HOG info touch /tmp/%[1]s await /tmp/%[2]s race 4 16MiB touch /tmp/%[1]s2 await /tmp/%[2]s2 | grep raced & "
	exit, output := h.start(t, fmt.Sprintf(racer, "a", "b")+fmt.Sprintf(racer, "b", "a")+"wait", h.limited).ends()
	var first, second int
	_, err := fmt.Sscanf(output, "raced %d\nraced %d\n", &first, &second)
	must.NoError(t, err, must.Sprint(output, exit))
	// With no reading of the card, each context counts as the allowance less the margin.
	must.Eq(t, 4096-2*(768-128), first+second)
}

func (h host) turns(t *testing.T) {
	// A launch waits for a second at most. The last step checks that a launch's arguments come through.
	const script = `for how in plain ex graph; do
		HOG kernels $how 1000 work 1 /tmp/never | while read -r _ ns _; do [ $ns -ge 1000000000 ] && echo $how waited && break; done &
	done | sort; HOG kernel`
	k := h.start(t, script, h.limited, func(l *sandbox.Launch) { l.Limiter.TakesTurns = true })
	news := make(chan limiter.News)
	go k.AttendLimiter(t.Context(), limiter.Driver{News: news, Lend: func(limiter.Loan) size.MiB { return 0 }, AtWork: func(bool) {}, Counted: func(limiter.Count) {}})
	go func() {
		for ; t.Context().Err() == nil; time.Sleep(limiter.TurnLasts / 10) {
			select {
			case news <- limiter.News{Turn: &limiter.Turn{Paced: true, Held: 1}}:
			case <-t.Context().Done():
			}
		}
	}()
	k.prints("ex waited", "graph waited", "plain waited")
}
