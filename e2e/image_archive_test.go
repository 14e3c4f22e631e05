package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/gpushare/gpushare/internal/testbed/imagetest"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

const keepPacked = "options {\narchive = false\n}"

// artifactOf serves data, and returns the block that fetches it as local/<name>, with these further lines.
func artifactOf(t *testing.T, name string, data []byte, lines ...string) string {
	t.Helper()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(data) }))
	t.Cleanup(server.Close)
	return fmt.Sprintf("artifact {\nsource = \"%s/%s\"\n%s\n}", server.URL, name, strings.Join(lines, "\n"))
}

// giveDocker puts an image that prints text into the node's Docker engine, under name.
func (n node) giveDocker(name, text string) {
	n.t.Helper()
	ref := imagetest.NewRegistry(n.t).Push(n.t, "app:1", scriptImage(n.t, "echo "+text)).Ref
	n.docker(nil, "pull", ref)
	n.docker(nil, "tag", ref, name)
}

func TestImageArchivesThatDockerSaved(t *testing.T) {
	n := startNode(t, withDocker(t, rig.NodeConfig{Cards: oneCard}))
	n.giveDocker("app:latest", "latest")
	n.giveDocker("app:2", "two")
	n.giveDocker("team/tool:3", "tool")
	one, several := n.docker(nil, "save", "app:2"), n.docker(nil, "save", "app:latest", "app:2", "team/tool:3")
	from := func(n node, data []byte, name string) run {
		return n.submit(rig.Job{Config: imageKey("docker-archive:local/app.tar" + name), Task: artifactOf(n.t, "app.tar", data, keepPacked)})
	}

	t.Run("run however they are compressed", func(t *testing.T) {
		var runs []run
		for _, kind := range []types.MediaType{"plain", "gzip", "zstd", "xz", "bzip2"} {
			runs = append(runs, from(n.in(t), imagetest.Compress(t, kind, one), ""))
		}
		for _, r := range runs {
			r.outputIs("two\n")
		}
	})

	t.Run("give the image that is named", func(t *testing.T) {
		n := n.in(t)
		first, second := scriptImage(t, "echo first"), scriptImage(t, "echo second")
		first.Names, second.Names = []string{"v1"}, []string{"v2"}
		oci := n.submit(rig.Job{Config: imageKey("oci-archive:local/app.tar:v2"), Task: artifactOf(t, "app.tar", first.OCIArchive(t, second), keepPacked)})
		for r, want := range map[run]string{
			from(n, several, ":app"):                     "latest\n",
			from(n, several, ":docker.io/library/app:2"): "two\n",
			from(n, several, ":team/tool:3"):             "tool\n",
			from(n, one, ":app"):                         "two\n",
			oci:                                          "second\n",
		} {
			r.outputIs(want)
		}
	})

	t.Run("say what is wrong", func(t *testing.T) {
		n := n.in(t)
		exported := n.docker(nil, "export", strings.TrimSpace(string(n.docker(nil, "create", "--network=none", "app:2"))))
		unpacked := func(lines ...string) run {
			return n.submit(rig.Job{Config: imageKey("docker-archive:local/app.tar.gz"), Task: artifactOf(t, "app.tar.gz", imagetest.Compress(t, "gzip", one), lines...)})
		}
		for r, parts := range map[run][]string{
			from(n, several, ""):                        {"several images", `"app:2", "app:latest", "team/tool:3"`},
			from(n, one, ":app:3"):                      {`no image named "app:3", only "app:2"`},
			from(n, exported, ""):                       {"docker save", "not `export`"},
			from(n, one[:len(one)/2], ""):               {"cut short"},
			from(n, []byte("<html>Sign in</html>"), ""): {"web page", "URL"},
			unpacked(): {"was not found", "archive = false"},
			unpacked(`destination = "local/app.tar.gz"`): {"is a folder", "archive = false"},
		} {
			r.fails(parts...)
		}
		n.awaitImageCache("tmp", 0)
	})
}
