package sandbox

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"
	cdispec "tags.cncf.io/container-device-interface/specs-go"
)

func TestACDISpecGivesOnlyThingsToRead(t *testing.T) {
	folder := t.TempDir()
	file, pipe, gone := filepath.Join(folder, "file"), filepath.Join(folder, "pipe"), filepath.Join(folder, "gone")
	must.NoError(t, os.WriteFile(file, nil, 0o666))
	must.NoError(t, unix.Mkfifo(pipe, 0o666))
	for name, c := range map[string]struct{ source, options, want string }{
		"a library":                 {file, "ro bind", "ro bind rro"},
		"a writable file":           {file, "bind", "bind rro"},
		"a folder of libraries":     {folder, "ro rbind", "ro rbind rro"},
		"a tmpfs":                   {"tmpfs", "size=1m", "size=1m"},
		"a pipe":                    {pipe, "ro bind", ""},
		"a folder to share":         {folder, "rw bind", ""},
		"MPS's folder of pipes":     {folder, "ro bind noexec", ""},
		"a stopped daemon's socket": {gone, "bind noexec", ""},
	} {
		t.Run(name, func(t *testing.T) {
			kept, err := onlyToRead([]*cdispec.Mount{{HostPath: c.source, Options: strings.Fields(c.options)}})
			must.NoError(t, err)
			if c.want == "" {
				must.SliceEmpty(t, kept)
			} else {
				must.Eq(t, []*cdispec.Mount{{HostPath: c.source, Options: strings.Fields(c.want)}}, kept)
			}
		})
	}
}
