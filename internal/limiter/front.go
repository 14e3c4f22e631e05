package limiter

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"regexp"
	"runtime"
	"strings"
)

// LibraryName matches the names of the files that may need a front.
var LibraryName = regexp.MustCompile(`^lib(cuda|nvidia-ml)\.so[.\d]*$`)

// ErrNotNVIDIAs is for a file that no program on this machine could load as libcuda or NVML, such as a 32-bit one.
var ErrNotNVIDIAs = errors.New("it is not NVIDIA's library for this machine")

// The placeholders of scripts/limiter.sh.
var realPlaceholder, sharedPlaceholder = "/real" + strings.Repeat("~", 90), "/shared" + strings.Repeat("~", 90)

// compatNote is the section from which NVIDIA's container toolkit learns whether to prefer an image's own libcuda.
const compatNote = ".note.cuda.fwd_compatibility"

// Front returns the file that stands in for one of NVIDIA's libraries. Where it
// is loaded, that library must be at realPath, and a Limiter's folder at sharedPath.
func (t Terms) Front(library io.ReaderAt, realPath, sharedPath string) ([]byte, error) {
	return t.frontFrom(built, runtime.GOARCH, library, realPath, sharedPath)
}

func (t Terms) frontFrom(fronts fs.FS, arch string, library io.ReaderAt, realPath, sharedPath string) ([]byte, error) {
	nvidias, err := readLibrary(library, arch)
	if err != nil {
		return nil, ErrNotNVIDIAs
	}
	exports := nvidias.exports()
	var name string
	switch {
	case exports["cuInit"] != nil && t.TakesTurns:
		name = "libcuda-turns"
	case exports["cuInit"] != nil:
		name = "libcuda"
	case exports["nvmlDeviceGetMemoryInfo"] != nil:
		name = "libnvidia-ml"
	default:
		return nil, ErrNotNVIDIAs
	}
	file, err := builtFile(fronts, name, arch)
	if err != nil {
		return nil, err
	}
	if file, err = fillIn(file, realPath, sharedPath); err != nil {
		return nil, err
	}
	front, err := readLibrary(bytes.NewReader(file), arch)
	if err != nil {
		return nil, fmt.Errorf("this gpushare's front on %s is damaged (%w): install gpushare again", name, err)
	}
	return front.standInFor(nvidias, exports, file), nil
}

func fillIn(file []byte, realPath, sharedPath string) ([]byte, error) {
	for placeholder, path := range map[string]string{realPlaceholder: realPath, sharedPlaceholder: sharedPath} {
		if len(path) > len(placeholder) {
			return nil, fmt.Errorf("the path %s is too long for a front", path)
		}
		file = bytes.ReplaceAll(file, []byte(placeholder), append([]byte(path), make([]byte, len(placeholder)-len(path))...))
	}
	return file, nil
}

// standInFor makes the front's file export what NVIDIA's does.
//
// The loader finds symbols through the program headers, and a linker through
// the section headers. So only the sections list the calls that the front does
// not wrap: `-lcuda` links, and the program then gets NVIDIA's own function.
func (l *library) standInFor(nvidias *library, exports map[string]*elf.Sym64, file []byte) []byte {
	var code elf.Sym64
	wrapped := l.exports()
	for name, symbol := range wrapped {
		code = *symbol
		// A program that looks for a call must not find one that the driver lacks.
		if exports[name] == nil {
			*symbol = elf.Sym64{Name: symbol.Name, Info: elf.ST_INFO(elf.STB_WEAK, elf.STT_FUNC)}
		}
	}
	table := l.sections[l.symbolSection]
	copy(file[table.Off:], encode(l.symbols))

	// A linker with a sysroot of its own cannot find NVIDIA's library, which brings in what the front needs.
	for i, symbol := range l.symbols {
		if i > 0 && elf.SectionIndex(symbol.Shndx) == elf.SHN_UNDEF {
			l.symbols[i].Info = elf.ST_INFO(elf.STB_WEAK, elf.ST_TYPE(symbol.Info))
		}
	}
	for _, symbol := range nvidias.symbols {
		if name := text(nvidias.names, symbol.Name); exports[name] != nil && wrapped[name] == nil {
			l.symbols = append(l.symbols, elf.Sym64{Name: addText(&l.names, name), Info: symbol.Info, Shndx: code.Shndx, Value: code.Value, Size: symbol.Size})
		}
	}
	moveToEnd := func(section *elf.Section64, content []byte) {
		file = append(file, make([]byte, -len(file)&7)...)
		section.Off, section.Size, section.Addr, section.Flags = uint64(len(file)), uint64(len(content)), 0, 0
		file = append(file, content...)
	}
	if nvidias.compat != nil {
		l.sections = append(l.sections, elf.Section64{Name: addText(&l.sectionNames, compatNote), Type: uint32(elf.SHT_NOTE), Addralign: 4})
		moveToEnd(&l.sections[len(l.sections)-1], nvidias.compat)
	}
	moveToEnd(&l.sections[l.header.Shstrndx], l.sectionNames)
	moveToEnd(&l.sections[table.Link], l.names)
	moveToEnd(&l.sections[l.symbolSection], encode(l.symbols))
	l.header.Shoff, l.header.Shnum = uint64(len(file)), uint16(len(l.sections))
	copy(file, encode(l.header))
	return append(file, encode(l.sections)...)
}
