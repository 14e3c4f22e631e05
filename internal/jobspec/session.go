package jobspec

import (
	"archive/zip"
	"bytes"
	"encoding/base64"
	"io/fs"
	"net/url"
	"path/filepath"
	"strings"
	"time"
	"unicode/utf8"
)

const (
	// ProjectDir is where a task has its session's files.
	ProjectDir = "/local/project"
	// MaxPacked bounds the files' archive. Nomad keeps it in the servers' memory, with the job.
	MaxPacked = 1 << 20
	// MaxUnpacked bounds the files' sizes, and MaxFiles the files and the folders on their paths.
	MaxUnpacked, MaxFiles = 32 << 20, 20_000
	// Release is sent as a signal, and says that the task need not linger. No process gets it.
	Release = "release"
	// maxLinger bounds how long an ended task keeps its devices from others.
	maxLinger = time.Minute
)

// sessionBlock has what `gpushare run`, `shell` and `notebook` need, and a job could not say otherwise.
type sessionBlock struct {
	Argv    []string `json:"argv"`
	Env     []string `json:"env"`
	Files   string   `json:"files"`
	Timeout string   `json:"timeout"`
	Linger  string   `json:"linger"`
	Relay   bool     `json:"relay_stop"`
}

// Session is a `session` block, decoded.
type Session struct {
	// Argv is the whole command line, and Env has NAME=VALUE pairs. Nothing in them is expanded.
	Argv []string `json:"argv,omitempty"`
	Env  []string `json:"env,omitempty"`
	// Files are unpacked at the task's start, and so are no part of its record.
	Files fs.FS `json:"-"`
	// RelayStop has a stop's signal find the programs behind a script, as Ctrl-C does.
	RelayStop bool `json:"relay_stop,omitempty"`
	// Timeout is how long the task lives after the last exec was asked for. It is 0 for no limit.
	Timeout time.Duration `json:"timeout_ns,omitempty"`
	// Linger is how long Nomad is not told of the task's end, unless the task is released.
	Linger time.Duration `json:"linger_ns,omitempty"`
}

func (b Block) readSession(r *Reader) Session {
	s := Session{
		Argv: r.unescape("session.argv", b.Session.Argv), Env: r.unescape("session.env", b.Session.Env),
		Files: r.archive(b.Session.Files), Timeout: r.Duration("session.timeout", b.Session.Timeout, 0), RelayStop: b.Session.Relay,
		Linger: r.Duration("session.linger", b.Session.Linger, 0),
	}
	if s.Linger > maxLinger {
		r.Failf("session.linger = %q must be 1m at most", b.Session.Linger)
	}
	if len(s.Argv) > 0 && (b.Command != "" || len(b.Args)+len(b.Entrypoint) > 0) {
		r.Failf("session.argv is the whole command line: remove `command`, `args` and `entrypoint`")
	}
	for _, pair := range s.Env {
		if strings.Index(pair, "=") < 1 {
			r.Failf("session.env = %.40q must be NAME=VALUE", pair)
		}
	}
	return s
}

func (r *Reader) unescape(key string, escaped []string) (texts []string) {
	for _, typed := range escaped {
		text, err := url.PathUnescape(typed)
		if err != nil || !utf8.ValidString(text) || strings.Contains(text, "\x00") {
			r.Failf(`%s = %.40q must be UTF-8 text, percent-encoded as in a URL: write "%%25" for "%%"`, key, typed)
		}
		texts = append(texts, text)
	}
	return texts
}

func (r *Reader) archive(encoded string) fs.FS {
	if encoded == "" {
		return nil
	}
	var archive *zip.Reader
	packed, err := base64.StdEncoding.DecodeString(encoded)
	if err == nil && len(packed) <= MaxPacked {
		archive, _ = zip.NewReader(bytes.NewReader(packed), int64(len(packed))) // nil unless it is one
	}
	if archive == nil {
		r.Failf("session.files must be a zip archive of up to 1 MiB, in base64: have `gpushare run -copy PATH -print` write it")
		return nil
	}
	// The reader holds each file to its stated size.
	var unpacked, files uint64
	escapes := false
	for _, f := range archive.File {
		unpacked, files = unpacked+min(f.UncompressedSize64, MaxUnpacked+1), files+1+uint64(strings.Count(f.Name, "/")+strings.Count(f.Name, `\`))
		escapes = escapes || !filepath.IsLocal(f.Name)
	}
	if escapes || unpacked > MaxUnpacked || files > MaxFiles {
		r.Failf("session.files unpacks to more than 32 MiB or 20,000 files, or to a path outside its folder: use a volume, an image or an `artifact`")
	}
	return archive
}
