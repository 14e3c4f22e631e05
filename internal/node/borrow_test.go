package node

import (
	"slices"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/enforcer"
	"github.com/gpushare/gpushare/internal/ledger"
	"github.com/gpushare/gpushare/internal/oomtext"
	"github.com/gpushare/gpushare/internal/sandbox"
	"github.com/gpushare/gpushare/internal/size"
)

func TestALearnedShareOverlooksAnOutlierButFollowsAJobThatHasGrown(t *testing.T) {
	runs := func(usual, large int) []size.MiB {
		return slices.Concat(slices.Repeat([]size.MiB{1200}, usual), slices.Repeat([]size.MiB{9000}, large))
	}
	learned := func(peaks []size.MiB) size.MiB {
		share, _ := learnedShare(peaks)
		return share
	}
	must.Eq(t, 0, learned(nil))
	must.Eq(t, 1344, learned(runs(1, 0)))
	must.Eq(t, 1344, learned(runs(6, 1)))
	must.Eq(t, 1344, learned(runs(28, 4)))
	must.Eq(t, 9920, learned(runs(27, 5)))
}

func TestABorrowerThatIsRefusedTheSameAgainNeedsALittleMoreAndThenMuchMore(t *testing.T) {
	task := &Task{}
	task.Grant = ledger.Grant{Share: 4000, Limit: 20000}
	exit := sandbox.Exit{GPUErrors: []oomtext.Sighting{{At: time.Now(), Held: 400, Asked: 11000, Source: oomtext.Refusal}}}
	for _, needs := range []size.MiB{11400, 11528, 11784, 12296, 13320, 14985} {
		task.guaranteeMore(exit, enforcer.Finding{}, true)
		must.Eq(t, needs, task.Needs)
	}
}
