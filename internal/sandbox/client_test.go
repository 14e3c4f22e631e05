package sandbox

import (
	"encoding/json"
	"net"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/statefile"
)

func TestWatchNeitherSpinsNorGivesUpOnASupervisorThatHangsUp(t *testing.T) {
	for name, serve := range map[string]func(*net.UnixConn){
		"at once": func(*net.UnixConn) {},
		"after a mismatch": func(conn *net.UnixConn) {
			_, _, _ = readRequest(conn)
			_ = json.NewEncoder(conn).Encode(reply{Error: "this supervisor speaks protocol 2, not 1"})
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			listener, err := statefile.Listen("unix", dir, socketName, 0o600)
			must.NoError(t, err)
			var dials atomic.Int32
			go func() {
				for conn, err := listener.AcceptUnix(); err == nil; conn, err = listener.AcceptUnix() {
					if dials.Add(1) == watchBurst+2 {
						_ = statefile.Write(filepath.Join(dir, statusName), Status{Protocol: 2, Attempt: 1, Exit: &Exit{Code: 3}})
					}
					serve(conn)
					_ = conn.Close()
				}
			}()
			began := time.Now()
			updates := Attach(dir).Watch(t.Context())

			status, alive := <-updates
			must.True(t, alive)
			must.Eq(t, &Exit{Code: 3}, status.Exit, must.Sprint("the first status is the exit that the supervisor wrote down"))
			must.LessEq(t, watchBurst+1+int32(time.Since(began)/watchEvery), dials.Load())
			_, answered := Attach(dir).Status(time.Minute)
			must.False(t, answered)

			must.NoError(t, listener.Close())
			for range updates { // it ends once the supervisor is gone
			}
		})
	}
}
