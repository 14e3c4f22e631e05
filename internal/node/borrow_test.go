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
	must.Eq(t, 0, learnedShare(nil))
	must.Eq(t, 1344, learnedShare(runs(1, 0)))
	must.Eq(t, 1344, learnedShare(runs(6, 1)))
	must.Eq(t, 1344, learnedShare(runs(28, 4)))
	must.Eq(t, 9920, learnedShare(runs(27, 5)))
}
