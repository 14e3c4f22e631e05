package jobspec

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/nomadplugin"
)

// ulimitNames have Linux's numbers, also where the job is checked on macOS.
var ulimitNames = map[string]int{
	"cpu": 0, "fsize": 1, "data": 2, "stack": 3, "core": 4, "rss": 5, "nproc": 6, "nofile": 7, "memlock": 8,
	"as": 9, "locks": 10, "sigpending": 11, "msgqueue": 12, "nice": 13, "rtprio": 14, "rttime": 15,
}

// ulimits reads "4096", "1024:4096", "-1" and "unlimited".
func (r *Reader) ulimits(blocks nomadplugin.Maps) (limits []model.Ulimit) {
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
				r.Failf("ulimit has no %q: its names are %s", name, strings.Join(slices.Sorted(maps.Keys(ulimitNames)), ", "))
			case softErr != nil || hardErr != nil || soft > hard:
				r.Failf(`ulimit.%s = %q must be a number, "-1" for no limit, or a soft and a higher hard limit such as "1024:4096"`, name, block[name])
			}
			limits = append(limits, model.Ulimit{Resource: resource, Soft: soft, Hard: hard})
		}
	}
	return limits
}
