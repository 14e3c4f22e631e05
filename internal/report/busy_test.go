package report

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"
)

func TestBusyIsTheMeanOfWhatWasMeasuredAcrossDriversAndAttempts(t *testing.T) {
	s := subject(t)
	recordBriefly(t, s)
	must.Nil(t, saved(t, s).Busy)

	for _, percent := range []int{100, 20} {
		r := Open(s)
		r.Busy(time.Second, percent)
		r.Close()
	}
	r := Open(s)
	r.Ended(after(5), 1)
	r.Attempt(2, after(6), oneShare)
	r.Busy(4*time.Second, 0)
	r.Close()

	h := saved(t, s)
	must.Eq(t, []*int{new(20), new(60), new(0)}, []*int{h.Busy, h.Attempts[0].Busy, h.Attempts[1].Busy})
}
