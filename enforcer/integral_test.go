package enforcer

import (
	"testing"
	"time"

	"github.com/shoenig/test/must"
)

func TestEachSampleHoldsUntilTheNext(t *testing.T) {
	var i integrator
	at := func(second int64) time.Time { return time.Unix(1000+second, 0) }
	must.Eq(t, Integral{}, i.until(at(0)))
	i.add(at(0), 100)
	i.add(at(2), 500)
	must.Eq(t, Integral{Since: at(0), MiBSeconds: 2*100 + 3*500, Used: 500}, i.until(at(5)))

	i.add(at(6), 0)
	i.add(at(7), 0)
	must.Eq(t, 2*100+3*500, i.until(at(5)).MiBSeconds, must.Sprint("time after the task's end was counted"))
}
