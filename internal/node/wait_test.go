package node

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/ledger"
)

func TestALongQueueCostsAWaiterFourEventsAndTheLastSaysThatItIsNext(t *testing.T) {
	now := time.Unix(0, 0)
	told, places := toldWait{Place: 1000, At: now}, []int{}
	for place := 1000; place > -100; place-- {
		// Its place goes on swinging once it has been first.
		w := ledger.Waiter{Place: max(place, 1-place%2)}
		if told.outdatedBy(w, now) {
			told, places = toldWait{Place: w.Place, At: now, Updates: told.Updates + 1}, append(places, w.Place)
		}
		now = now.Add(time.Second)
	}
	must.Eq(t, []int{997, 988, 961, 1}, places)
}
