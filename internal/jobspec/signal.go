package jobspec

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// signalNames are in the order of Linux's numbers, also where the job is checked on macOS.
var signalNames = strings.Fields(`HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT
	CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS`)

// ParseSignal reads "SIGHUP", "hup", "1" or "SIGRTMIN+3".
func ParseSignal(name string) (syscall.Signal, error) {
	const firstRealTime, lastSignal = 34, 64 // as Docker and glibc count
	if number, err := strconv.Atoi(name); err == nil && number > 0 && number <= lastSignal {
		return syscall.Signal(number), nil
	}
	short := strings.TrimPrefix(strings.ToUpper(name), "SIG")
	if i := slices.Index(signalNames, short); i >= 0 {
		return syscall.Signal(i + 1), nil
	}
	for prefix, base := range map[string]int{"RTMIN": firstRealTime, "RTMAX": lastSignal} {
		offset, found := strings.CutPrefix(short, prefix)
		if n, err := strconv.Atoi(cmp.Or(offset, "0")); found && err == nil && base+n >= firstRealTime && base+n <= lastSignal {
			return syscall.Signal(base + n), nil
		}
	}
	return 0, fmt.Errorf(`%q is not a signal: write a name such as "SIGTERM"`, name)
}
