package jobspec

import (
	"archive/zip"
	"bytes"
	"encoding/base64"
	"testing"

	"github.com/shoenig/test/must"
)

func TestASessionsMistakesAreNamed(t *testing.T) {
	archive := func(name string, size uint64) string {
		var packed bytes.Buffer
		w := zip.NewWriter(&packed)
		_, err := w.CreateRaw(&zip.FileHeader{Name: name, UncompressedSize64: size})
		must.NoError(t, err)
		must.NoError(t, w.Close())
		return base64.StdEncoding.EncodeToString(packed.Bytes())
	}
	for want, session := range map[string]map[string]any{
		"remove `command`":        {"argv": []string{"true"}},
		`write "%25"`:             {"env": []string{"A=100%"}},
		"must be UTF-8":           {"env": []string{"A=%FF"}},
		"must be NAME=VALUE":      {"env": []string{"=1"}},
		"must be a zip archive":   {"files": "bm90IGEgemlw"},
		"more than 32 MiB":        {"files": archive("large", 1<<63)},
		"path outside its folder": {"files": archive("../up", 0)},
		"session.timeout = 30":    {"timeout": "30"},
		"must be 1m at most":      {"linger": "2m"},
	} {
		must.ErrorContains(t, validate(map[string]any{"command": "true", "session": session}), want)
	}
}
