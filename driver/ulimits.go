package driver

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/sandbox"
)

var ulimitNames = map[string]int{
	"as": unix.RLIMIT_AS, "core": unix.RLIMIT_CORE, "cpu": unix.RLIMIT_CPU, "data": unix.RLIMIT_DATA, "fsize": unix.RLIMIT_FSIZE,
	"locks": unix.RLIMIT_LOCKS, "memlock": unix.RLIMIT_MEMLOCK, "msgqueue": unix.RLIMIT_MSGQUEUE, "nice": unix.RLIMIT_NICE,
	"nofile": unix.RLIMIT_NOFILE, "nproc": unix.RLIMIT_NPROC, "rss": unix.RLIMIT_RSS, "rtprio": unix.RLIMIT_RTPRIO,
	"rttime": unix.RLIMIT_RTTIME, "sigpending": unix.RLIMIT_SIGPENDING, "stack": unix.RLIMIT_STACK,
}

// ulimits reads "4096", "1024:4096", "-1" and "unlimited".
func (r *reader) ulimits(blocks nomadplugin.Maps) (limits []sandbox.Ulimit) {
	number := func(text string) (uint64, error) {
		if text = strings.TrimSpace(text); text == "-1" || text == "unlimited" {
			return math.MaxUint64, nil
		}
		return strconv.ParseUint(text, 10, 64)
	}
	for _, block := range blocks {
		for _, name := range slices.Sorted(maps.Keys(block)) {
			resource, known := ulimitNames[strings.ToLower(name)]
			first, second, _ := strings.Cut(block[name], ":")
			soft, softErr := number(first)
			hard, hardErr := number(cmp.Or(second, first))
			switch {
			case !known:
				r.failf("ulimit has no %q: its names are %s", name, strings.Join(slices.Sorted(maps.Keys(ulimitNames)), ", "))
			case softErr != nil || hardErr != nil || soft > hard:
				r.failf(`ulimit.%s = %q must be a number, "-1" for no limit, or a soft and a higher hard limit such as "1024:4096"`, name, block[name])
			}
			limits = append(limits, sandbox.Ulimit{Resource: resource, Soft: soft, Hard: hard})
		}
	}
	return limits
}
