package jobspec

import (
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/nomadplugin"
)

var withPort = nomadplugin.Task{Ports: []nomadplugin.Port{{Label: "http", HostIP: "192.0.2.1", Value: 20000, To: 8000}}}

func TestIgnoredPathsAreWholeOrPrefixes(t *testing.T) {
	j, err := typed[Block](t, `{"command": "serve", "gpu": {"park": true},
		"sleep": {"port": "http", "ignore_paths": ["health", "/gradio_api/heartbeat/*", "ws*", "/a%2A"]}}`).read(withPort, nil)
	must.NoError(t, err)
	must.Eq(t, []string{"/health", "/a*"}, j.Sleep.IgnorePaths)
	must.Eq(t, []string{"/gradio_api/heartbeat/", "/ws"}, j.Sleep.IgnorePrefixes)
	must.Eq(t, 8000, j.Sleep.To)
	must.True(t, j.Park)
}

func TestSleepAndParkingMistakesNameTheFix(t *testing.T) {
	for keys, want := range map[string]string{
		`"gpu": {}, "sleep": {"port": "http", "ignore_paths": ["*"]}`:                      "nothing would wake the service",
		`"gpu": {}, "sleep": {"port": "http", "ignore_paths": ["/a/*/b"]}`:                 `may have a "*", at its end`,
		`"gpu": {}, "sleep": {"port": "http", "ready_path": "/a*"}`:                        "must be one whole path",
		`"gpu": {}, "sleep": {"port": "http", "protocol": "tcp", "ignore_paths": ["/a*"]}`: `needs protocol = "http"`,
		`"gpu": {"park": true}`: "add preemptible = true or a `sleep` block",
	} {
		_, err := typed[Block](t, `{"command": "serve", `+keys+`}`).read(withPort, nil)
		must.ErrorContains(t, err, want)
	}
}
