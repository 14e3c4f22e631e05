package image

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
)

// reference is a parsed Request.Ref. One of its fields is set.
type reference struct {
	remote  name.Reference
	archive string // clean, and relative to the task's folder
}

// CheckRef reports whether ref is well formed: a name in a registry, as Docker
// takes it or after "docker://", or an archive in the task's folder, after
// "oci-archive:" or "docker-archive:" or just ending like a tar file.
func CheckRef(ref string) error {
	_, err := parseRef(ref)
	return err
}

func parseRef(text string) (ref reference, err error) {
	if file, ok := archivePath(text); ok {
		ref.archive, err = cleanArchivePath(file)
	} else if _, after, _ := strings.Cut(text, "@"); strings.Contains(after, "/") {
		// Quoting this name would show its password.
		return ref, fail(nil, "Cannot use an image whose name holds credentials: put them in the task's `auth` block.")
	} else {
		ref.remote, err = parseRemote(strings.TrimPrefix(text, "docker://"))
	}
	if err != nil {
		return ref, sentence(text, err)
	}
	return ref, nil
}

func parseRemote(text string) (name.Reference, error) {
	if scheme, _, ok := strings.Cut(text, "://"); ok {
		return nil, fmt.Errorf("a name is not a URL: leave out %q", scheme+"://")
	}
	ref, err := name.ParseReference(text)
	// The library lets ".." through, which would reach other paths on the server.
	if err != nil || !fs.ValidPath(ref.Context().RepositoryStr()+"/"+ref.Identifier()) {
		return nil, errors.New(`the name is malformed: write it in lower case like "pytorch/pytorch:2.4", "host:5000/app@sha256:<64 hex digits>" or "oci-archive:local/app.tar"`)
	}
	return ref, nil
}

func archivePath(text string) (string, bool) {
	if kind, file, ok := strings.Cut(text, ":"); ok {
		return file, kind == "oci-archive" || kind == "docker-archive"
	}
	for _, suffix := range []string{".tar", ".tar.gz", ".tgz", ".tar.zst"} {
		if strings.HasSuffix(text, suffix) {
			return text, true
		}
	}
	return "", false
}

func cleanArchivePath(file string) (string, error) {
	file = path.Clean(file)
	if strings.HasPrefix(file, "/local/") { // what ${NOMAD_TASK_DIR} expands to
		file = file[1:]
	}
	if file == "." || !fs.ValidPath(file) {
		return "", errors.New(`an archive must be a file inside the task's folder: write a path such as "oci-archive:local/app.tar"`)
	}
	if top, _, _ := strings.Cut(file, "/"); top == "private" {
		return "", errors.New("the task's private folder is Nomad's own: put the archive in local/")
	}
	return file, nil
}

// moves reports whether ref is looked up at every start, as Nomad's docker driver does for "latest".
func (r reference) moves() bool {
	return r.remote == nil || r.remote.Identifier() == name.DefaultTag
}
