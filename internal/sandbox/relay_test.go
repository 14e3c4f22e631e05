package sandbox

import (
	"bytes"
	"io"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/size"
)

// relayToPipe starts a relay on a log that is opened as a supervisor's is.
func relayToPipe(t *testing.T) (r *relay, task, collector *os.File) {
	t.Helper()
	var ends [2]int
	must.NoError(t, unix.Pipe2(ends[:], unix.O_CLOEXEC|unix.O_NONBLOCK))
	collector, log := os.NewFile(uintptr(ends[0]), "collector"), os.NewFile(uintptr(ends[1]), "log")
	r, task, err := startRelay(log, "", nil, newLatestError())
	must.NoError(t, err)
	t.Cleanup(func() { closeAll(task, log, collector) })
	return r, task, collector
}

func TestRelayDeliversEveryByteOnceAndSeesAnErrorAmongThem(t *testing.T) {
	random := rand.NewChaCha8([32]byte{})
	output := make([]byte, 8<<20)
	_, _ = random.Read(output)
	copy(output[5<<20:], "CUDA out of memory")

	r, task, collector := relayToPipe(t)
	go func() {
		defer closeAll(r.to)
		for rest := output; len(rest) > 0; {
			n, _ := task.Write(rest[:min(len(rest), 1<<(random.Uint64()%19))])
			rest = rest[n:]
		}
		closeAll(task)
		r.drain()
	}()
	got, err := io.ReadAll(collector)
	must.NoError(t, err)
	must.True(t, bytes.Equal(output, got), must.Sprintf("got %d bytes of %d, or other ones", len(got), len(output)))
	<-r.done
	must.Len(t, 1, r.errors)
}

func TestRelayTellsOfAnErrorAtOnceAndOfItsSizeWhenThatComes(t *testing.T) {
	r, task, _ := relayToPipe(t)
	for _, step := range []struct {
		text  string
		asked size.MiB
	}{{"CUDA out of memory.", 0}, {" Tried to allocate 5000.00 MiB.\n", 4999}, {"CUDA out of memory\n", 0}} {
		_, err := task.WriteString(step.text)
		must.NoError(t, err)
		<-r.latest.changed
		must.Eq(t, step.asked, r.latest.seen.Load().Asked)
	}
	must.NoError(t, task.Close())
	r.drain()
}

func TestRelayObeysADeadlineWhileThePipeStaysOpen(t *testing.T) {
	r, task, collector := relayToPipe(t)
	_, err := task.WriteString("x")
	must.NoError(t, err)
	_, err = collector.Read(make([]byte, 1))
	must.NoError(t, err)

	must.NoError(t, r.from.SetDeadline(time.Now()))
	<-r.done
	flags, err := unix.FcntlInt(r.from.Fd(), unix.F_GETFL, 0)
	must.NoError(t, err)
	must.NonZero(t, flags&unix.O_NONBLOCK, must.Sprint("a blocking read would outlast the deadline"))
}
