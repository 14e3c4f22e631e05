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
	"slices"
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
	var paths []string
	for _, path := range j.Copy {
		paths = append(paths, filepath.Clean(path))
	}
	for _, path := range paths {
		if err := p.add(path, paths); errors.Is(err, errTooLarge) {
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

// placeOf gives a path's name in the archive: its place in another path's folder if it is in one, and else the top.
func placeOf(path string, all []string, isFolder bool) string {
	for _, folder := range all {
		if inside, err := filepath.Rel(folder, path); err == nil && inside != "." && filepath.IsLocal(inside) {
			return filepath.Join(placeOf(folder, all, true), inside)
		}
	}
	if isFolder {
		return "."
	}
	return filepath.Base(path)
}

// add takes a file, or what is in a folder. Whoever may read the job can read the archive,
// so hidden files, which often hold secrets, and links that leave the folder stay here.
func (p *packer) add(path string, all []string) error {
	info, err := os.Stat(path)
	if err != nil {
		return errors.Unwrap(err)
	}
	place := placeOf(path, all, info.IsDir())
	if info.Mode().IsRegular() {
		return p.addEntry(place, info, func() (*os.File, error) { return os.Open(path) })
	} else if !info.IsDir() {
		return errors.New("it is neither a file nor a folder: save its contents to a file first")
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
		switch whole := filepath.Join(path, name); {
		case entry.Name() == "__pycache__", slices.Contains(all, whole):
		case err != nil || strings.HasPrefix(entry.Name(), ".") || !entry.IsDir() && !info.Mode().IsRegular():
			p.leftOut = append(p.leftOut, whole)
		default:
			return p.addEntry(filepath.Join(place, name), info, func() (*os.File, error) { return root.Open(name) })
		}
		if entry.IsDir() {
			return fs.SkipDir
		}
		return nil
	})
}

func (p *packer) addEntry(name string, info fs.FileInfo, open func() (*os.File, error)) error {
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
	file, err := open()
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	_, err = io.Copy(to, file)
	return err
}
