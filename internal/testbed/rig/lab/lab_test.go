package lab

import (
	"os/exec"
	"testing"
	"time"

	"github.com/shoenig/test/must"
)

func seconds(values ...int64) (times []time.Time) {
	for _, v := range values {
		times = append(times, time.Unix(v, 0))
	}
	return times
}

func TestScheduleOfFourTasksInTwoPlaces(t *testing.T) {
	s := Schedule{Starts: seconds(0, 1, 4, 7), Ends: seconds(3, 5, 8, 10)}
	must.Eq(t, 10*time.Second, s.Span())
	must.Eq(t, 2, s.MostAtOnce())
	must.Eq(t, []time.Duration{time.Second, 2 * time.Second}, s.Handovers(2))
}

func TestStampIgnoresOtherLabelsAndHalfWrittenLines(t *testing.T) {
	at, err := Stamp("start 5\nstarted 9\nstart 7\nstart 80", "start")
	must.NoError(t, err)
	must.Eq(t, 7, at.UnixNano())
	_, err = Stamp("end 5\n", "start")
	must.ErrorContains(t, err, `no stamp "start"`)
}

func TestBriefKeepsThreeFigures(t *testing.T) {
	must.Eq(t, "12.3s", Brief(12345*time.Millisecond).String())
	must.Eq(t, "4.57ms", Brief(4567*time.Microsecond).String())
}

func TestDeathIsTimedAfterItsCause(t *testing.T) {
	sleeper := exec.CommandContext(t.Context(), "sleep", "1000")
	must.NoError(t, sleeper.Start())
	var killed time.Time
	died, err := TimeDeath(t.Context(), sleeper.Process.Pid, func() error {
		killed = time.Now()
		return sleeper.Process.Kill()
	})
	must.NoError(t, err)
	must.False(t, died.Before(killed))
	must.ErrorContains(t, sleeper.Wait(), "killed")
}
