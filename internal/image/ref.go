package image

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"regexp"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
)

// reference is a parsed Request.Ref and Load. One of its fields is set.
type reference struct {
	remote name.Reference
	// archives are the ways to read what the job typed. The first whose file exists is meant.
	archives []archiveRef
}

type archiveRef struct {
	file  string // clean, and relative to the task's folder
	image string // a name in the archive, or ""
}

// CheckLoad reports whether ref is well formed: a name in a registry, as Docker
// takes it or after "docker://", or an archive in the task's folder, as
// "oci-archive:file[:name]", "docker-archive:file[:name]" or just ending like a tar file.
// load is a Request's Load, and may be empty.
func CheckLoad(ref, load string) error {
	_, err := parseRef(ref, load)
	return err
}

func parseRef(text, load string) (ref reference, err error) {
	rest, prefixed := cutArchivePrefix(text)
	_, afterAt, _ := strings.Cut(text, "@")
	switch {
	case prefixed && load != "":
		err = errors.New("`image` and `load` both name an archive: remove `load`, or set `image` to the image's name in it")
	case prefixed, load == "" && tarName.MatchString(text):
		ref.archives, err = parseArchive(rest)
	case strings.Contains(afterAt, "/"):
		// Quoting this name would show its password.
		return ref, fail(nil, "Cannot use an image whose name holds credentials: put them in the task's `auth` block.")
	case load != "":
		ref.archives, err = parseLoad(load, strings.TrimPrefix(text, "docker://"))
	default:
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

func cutArchivePrefix(text string) (string, bool) {
	if kind, rest, ok := strings.Cut(text, ":"); ok && (kind == "oci-archive" || kind == "docker-archive") {
		return rest, true
	}
	return text, false
}

// tarName has no colon, which would make it a name with a tag or a port.
var tarName = regexp.MustCompile(`^[^:]*\.(tar(\.(gz|zst|xz|bz2))?|tgz|tzst|txz|tbz2?)$`)

// parseArchive reads "file" or "file:name". The colon may also be part of the file's name.
func parseArchive(text string) ([]archiveRef, error) {
	file, image, named := strings.Cut(text, ":")
	file, err := cleanArchivePath(file)
	if err != nil {
		return nil, fmt.Errorf(`%w, and write a path such as "oci-archive:local/app.tar"`, err)
	}
	if whole, err := cleanArchivePath(text); named && err == nil {
		return []archiveRef{{whole, ""}, {file, image}}, nil
	}
	return []archiveRef{{file, image}}, nil
}

// parseLoad reads a path below local/, as Nomad's docker driver does. People also type that folder's name.
func parseLoad(load, image string) ([]archiveRef, error) {
	file, err := cleanArchivePath("local/" + load)
	if err != nil {
		return nil, fmt.Errorf(`%w, and write a path such as load = "app.tar"`, err)
	}
	if typed, err := cleanArchivePath(load); err == nil && strings.HasPrefix(typed, "local/") {
		return []archiveRef{{file, image}, {typed, image}}, nil
	}
	return []archiveRef{{file, image}}, nil
}

func cleanArchivePath(file string) (string, error) {
	file = path.Clean(file)
	if strings.HasPrefix(file, "/local/") { // what ${NOMAD_TASK_DIR} expands to
		file = file[1:]
	}
	if file == "." || !fs.ValidPath(file) {
		return "", errors.New("an archive must be a file inside the task's folder: put it in local/")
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
