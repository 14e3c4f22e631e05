package sandbox

import (
	"encoding/json"
	"os"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/statefile"
	"github.com/gpushare/gpushare/internal/testbed/statetest"
)

// protocolV1 is never edited: a new version gets a folder beside it.
const protocolV1 = "testdata/protocol-v1/"

// receiveRequest has a supervisor's end of a socket read these bytes.
func receiveRequest(t *testing.T, message []byte) (request, error) {
	t.Helper()
	dir := t.TempDir()
	listener, err := statefile.Listen("unix", dir, socketName, 0o600)
	must.NoError(t, err)
	defer func() { _ = listener.Close() }()
	must.FileExists(t, dir+"/supervisor.sock")
	driver, err := statefile.Dial(dir, socketName)
	must.NoError(t, err)
	defer func() { _ = driver.Close() }()
	_, err = driver.Write(message)
	must.NoError(t, err)
	conn, err := listener.AcceptUnix()
	must.NoError(t, err)
	defer func() { _ = conn.Close() }()
	r, _, err := readRequest(conn)
	return r, err
}

func TestVersion1RequestsAreReadWhole(t *testing.T) {
	messages, err := statefile.Read[[]json.RawMessage](protocolV1 + "requests.json")
	must.NoError(t, err)
	var (
		requests []request
		ops      []string
	)
	for _, message := range messages {
		r, err := receiveRequest(t, append([]byte{1}, message...))
		must.NoError(t, err)
		requests, ops = append(requests, r), append(ops, r.Op)
	}
	statetest.KeptWhole(t, protocolV1+"requests.json", requests)
	must.Eq(t, []string{opWatch, opRemember, opLaunch, opSignal, opExec, opCloseLogs}, ops)
}

func TestVersion1RepliesAreReadWhole(t *testing.T) {
	replies, err := statefile.Read[[]reply](protocolV1 + "replies.json")
	must.NoError(t, err)
	statetest.KeptWhole(t, protocolV1+"replies.json", replies)
	must.NoError(t, replies[0].err())
	must.ErrorIs(t, replies[1].err(), ErrNotRunning)
}

func TestVersion1StatusIsReadWhole(t *testing.T) {
	dir := t.TempDir()
	must.NoError(t, os.CopyFS(dir, os.DirFS(protocolV1)))
	status, err := Attach(dir).LastStatus()
	must.NoError(t, err)
	statetest.KeptWhole(t, protocolV1+"status.json", status)
}

func TestRequestOfALaterProtocolIsRefused(t *testing.T) {
	_, err := receiveRequest(t, []byte("\xc8{}"))
	must.ErrorContains(t, err, "not 200")
}
