package client

import (
	"archive/zip"
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/gpushare/gpushare/internal/jobspec"
)

var errTooLarge = errors.New("-copy takes up to 1 MiB when zipped, 32 MiB when not, and 20,000 files. Name only the code, and bring the rest another way: " +
	"a host volume with -volume, an image with -image, your home on the nodes with -user, or an `artifact` block in the jobspec that -print writes")

// packer zips what -copy names.
type packer struct {
	archive         *zip.Writer
	packed          bytes.Buffer
	unpacked, files int64
	// taken has every name in the archive, and is true for a folder.
	taken   map[string]bool
	leftOut []string
}

// Pack reads the files that -copy names. It returns the names that it left out.
func (j *Job) Pack() (leftOut []string, _ error) {
	if len(j.Copy) == 0 {
		return nil, nil
	}
	p := &packer{taken: map[string]bool{}}
	p.archive = zip.NewWriter(&p.packed)
	for _, path := range j.Copy {
		if err := p.add(path); errors.Is(err, errTooLarge) {
			return nil, err
		} else if err != nil {
			return nil, fmt.Errorf("-copy %s: %w", path, err)
		}
	}
	if err := p.archive.Close(); err != nil || p.packed.Len() > jobspec.MaxPacked {
		return nil, errTooLarge
	}
	j.files = base64.StdEncoding.EncodeToString(p.packed.Bytes())
	return p.leftOut, nil
}

// add takes a file, or what is in a folder. Whoever may read the job can read the archive,
// so hidden files, which often hold secrets, and links that leave the folder stay here.
func (p *packer) add(path string) error {
	if info, err := os.Stat(path); err != nil {
		return errors.Unwrap(err)
	} else if info.Mode().IsRegular() {
		return p.addEntry(os.DirFS(filepath.Dir(path)), filepath.Base(path), info)
	}
	root, err := os.OpenRoot(path)
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	return fs.WalkDir(root.FS(), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return err
		}
		info, err := root.Stat(name)
		if err == nil && !strings.HasPrefix(entry.Name(), ".") && entry.Name() != "__pycache__" && (entry.IsDir() || info.Mode().IsRegular()) {
			return p.addEntry(root.FS(), name, info)
		}
		if entry.Name() != "__pycache__" {
			p.leftOut = append(p.leftOut, filepath.Join(path, name))
		}
		if entry.IsDir() {
			return fs.SkipDir
		}
		return nil
	})
}

func (p *packer) addEntry(from fs.FS, name string, info fs.FileInfo) error {
	if folder, taken := p.taken[name]; taken && folder && info.IsDir() {
		return nil
	} else if taken {
		return fmt.Errorf("an earlier -copy already brings %q: rename one of them", name)
	} else if !fs.ValidPath(name) || strings.Contains(name, `\`) {
		return fmt.Errorf("a zip archive cannot hold the name %q: rename it", name)
	}
	p.taken[name] = info.IsDir()
	header := &zip.FileHeader{Name: name, Method: zip.Deflate}
	if header.SetMode(info.Mode()); info.IsDir() {
		header.Name += "/"
	} else {
		p.unpacked += info.Size()
	}
	p.files += 1 + int64(strings.Count(header.Name, "/"))
	if p.unpacked > jobspec.MaxUnpacked || p.files > jobspec.MaxFiles || p.packed.Len() > jobspec.MaxPacked {
		return errTooLarge
	}
	to, err := p.archive.CreateHeader(header)
	if err != nil || info.IsDir() {
		return err
	}
	file, err := from.Open(name)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	_, err = io.Copy(to, file)
	return err
}
