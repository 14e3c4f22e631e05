package image

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	it "github.com/gpushare/gpushare/internal/image/imagetest"
	"github.com/gpushare/gpushare/internal/size"
)

// taskWith asks for an archive in a new task's folder.
func taskWith(t *testing.T, archive []byte) Request {
	t.Helper()
	dir := t.TempDir()
	must.NoError(t, os.Mkdir(filepath.Join(dir, "local"), 0o700))
	must.NoError(t, os.WriteFile(filepath.Join(dir, "local", "x.tar"), archive, 0o600))
	return Request{Ref: "oci-archive:local/x.tar", TaskDir: dir}
}

func TestArchivesAreToldApartByContent(t *testing.T) {
	first := it.Layer{it.File("says", "one")}
	image := it.New(first, it.Layer{it.File("says", "two"), it.File("more", "2")}, first)
	image.Config.Cmd = []string{"run"}
	for _, archive := range [][]byte{image.OCIArchive(t), image.DockerArchive(t)} {
		for _, data := range [][]byte{archive, it.Compress(t, "gzip", archive), it.Compress(t, "zstd", archive)} {
			img := get(t, open(t, options(t)), taskWith(t, data))
			must.Eq(t, map[string]string{"says": "one", "more": "2"}, tree(t, img.Rootfs))
			must.Eq(t, []string{"run"}, img.Config.Cmd)
		}
	}
}

func TestEqualArchivesAreUnpackedOnce(t *testing.T) {
	s, archive := open(t, options(t)), saying("one").OCIArchive(t)
	var seen []size.MiB
	var ids []string
	for range 2 {
		req := taskWith(t, archive)
		req.Progress = func(done, _ size.MiB) { seen = append(seen, done) }
		ids = append(ids, get(t, s, req).ID)
	}
	must.Eq(t, ids[0], ids[1])
	must.Eq(t, []size.MiB{0, 1}, seen)
}

func TestArchiveGainsNothingByClaimingACachedImagesDigests(t *testing.T) {
	s, image := open(t, options(t)), saying("secret")
	image.LayerType = "plain"
	for _, archive := range [][]byte{image.OCIArchive(t), image.DockerArchive(t)} {
		get(t, s, taskWith(t, archive))
		refused(t, s, taskWith(t, bytes.Replace(archive, []byte("secret"), []byte("forged"), 1)), "does not match its digest")
	}
}

func TestArchiveChangedAfterHashingIsRefused(t *testing.T) {
	s, req := open(t, options(t)), taskWith(t, saying("one").DockerArchive(t))
	file, err := openInTaskDir(req.TaskDir, "local/x.tar")
	must.NoError(t, err)
	t.Cleanup(func() { must.NoError(t, file.Close()) })
	src, err := resolveArchive(t.Context(), file, s.limits)
	must.NoError(t, err)
	must.NoError(t, src.copyTo(t.Context(), io.Discard, newMeter(), s.limits))

	must.NoError(t, os.WriteFile(filepath.Join(req.TaskDir, "local", "x.tar"), saying("two").DockerArchive(t), 0o600))
	_, err = s.build(t.Context(), src, newMeter())
	must.ErrorContains(t, err, "changed while it was read")
}

func TestArchiveMustBeARegularFileReachedWithoutSymlinks(t *testing.T) {
	s, req := open(t, options(t)), taskWith(t, saying("one").OCIArchive(t))
	must.NoError(t, os.Symlink("local/x.tar", filepath.Join(req.TaskDir, "link")))
	must.NoError(t, os.Symlink("local", filepath.Join(req.TaskDir, "dirlink")))
	must.NoError(t, unix.Mkfifo(filepath.Join(req.TaskDir, "fifo"), 0o600))
	for _, name := range []string{"link", "dirlink/x.tar", "fifo", "local"} {
		req.Ref = "docker-archive:" + name
		refused(t, s, req, "must be a regular file")
	}
	for _, name := range []string{"local/y.tar", "fifo/x.tar"} {
		req.Ref = "docker-archive:" + name
		must.ErrorIs(t, refusal(t, s, req, "not found"), ErrNotFound)
	}
}

func TestBadArchivesAreExplained(t *testing.T) {
	s := open(t, options(t))
	s.limits.size = 1
	contents := func(text string) []byte { return it.Layer{it.File("manifest.json", text)}.Tar(t) }
	for _, c := range []struct {
		data  []byte
		words string
	}{
		{nil, "docker save"},
		{[]byte("text"), "docker save"},
		{it.Layer{it.File("bin/sh", "")}.Tar(t), "not `export`"},
		{saying("one").DockerArchive(t)[:700], "not a whole"},
		{contents(`[{},{}]`), "holds 2 images"},
		{contents(`[{"Config":"../x.tar"}]`), `lacks "../x.tar"`},
		{make([]byte, 2<<20), "limit of 1 MiB"},
		{it.Compress(t, "gzip", make([]byte, 2<<20)), "limit of 1 MiB"},
	} {
		refused(t, s, taskWith(t, c.data), c.words)
	}
}
