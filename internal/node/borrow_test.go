package node

import (
	"slices"
	"testing"

	"github.com/shoenig/test/must"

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
