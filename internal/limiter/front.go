package limiter

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"regexp"
	"runtime"
	"slices"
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
func Front(library io.ReaderAt, realPath, sharedPath string) ([]byte, error) {
	nvidias, err := readLibrary(library)
	if err != nil {
		return nil, ErrNotNVIDIAs
	}
	exports := nvidias.exports()
	var name string
	switch {
	case exports["cuInit"] != nil:
		name = "libcuda"
	case exports["nvmlDeviceGetMemoryInfo"] != nil:
		name = "libnvidia-ml"
	default:
		return nil, ErrNotNVIDIAs
	}
	file, err := builtFile(name)
	if err != nil {
		return nil, err
	}
	for placeholder, path := range map[string]string{realPlaceholder: realPath, sharedPlaceholder: sharedPath} {
		if len(path) > len(placeholder) {
			return nil, fmt.Errorf("the path %s is too long for a front", path)
		}
		file = bytes.ReplaceAll(file, []byte(placeholder), append([]byte(path), make([]byte, len(placeholder)-len(path))...))
	}
	front, err := readLibrary(bytes.NewReader(file))
	if err != nil {
		return nil, fmt.Errorf("this gpushare's front on %s is damaged (%w): install gpushare again", name, err)
	}
	return front.standInFor(nvidias, exports, file), nil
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

// library is the part of an ELF file that lists its symbols.
type library struct {
	header              elf.Header64
	sections            []elf.Section64
	symbolSection       int
	symbols             []elf.Sym64
	names, sectionNames []byte
	compat              []byte
}

// readLibrary may be given an image's file, so it bounds all that it reads. Package elf would unpack a section of any size.
func readLibrary(file io.ReaderAt) (*library, error) {
	const largestSection, symbolBytes = 1 << 20, 24
	var (
		l   library
		err error
	)
	read := func(at uint64, into any) {
		if err == nil {
			err = binary.Read(io.NewSectionReader(file, int64(min(at, 1<<60)), 8*largestSection), binary.LittleEndian, into)
		}
	}
	content := func(index uint32) (data []byte) {
		if int(index) >= len(l.sections) || l.sections[index].Size > largestSection {
			err = errors.New("a section is missing or too large")
			return nil
		}
		data = make([]byte, l.sections[index].Size)
		read(l.sections[index].Off, data)
		return data
	}
	read(0, &l.header)
	machine := map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}[runtime.GOARCH]
	if string(l.header.Ident[:4]) != elf.ELFMAG || elf.Class(l.header.Ident[elf.EI_CLASS]) != elf.ELFCLASS64 || elf.Machine(l.header.Machine) != machine {
		return nil, errors.New("it is no library for this machine")
	}
	l.sections = make([]elf.Section64, l.header.Shnum)
	read(l.header.Shoff, l.sections)
	if l.symbolSection = slices.IndexFunc(l.sections, func(s elf.Section64) bool { return elf.SectionType(s.Type) == elf.SHT_DYNSYM }); l.symbolSection < 0 {
		return nil, errors.New("it has no symbols")
	}
	table := l.sections[l.symbolSection]
	l.names, l.sectionNames = content(table.Link), content(uint32(l.header.Shstrndx))
	l.symbols = make([]elf.Sym64, min(table.Size, largestSection)/symbolBytes)
	read(table.Off, l.symbols)
	if i := slices.IndexFunc(l.sections, func(s elf.Section64) bool { return text(l.sectionNames, s.Name) == compatNote }); i >= 0 {
		l.compat = content(uint32(i))
	}
	return &l, err
}

func (l *library) exports() map[string]*elf.Sym64 {
	exports := make(map[string]*elf.Sym64, len(l.symbols))
	for i, s := range l.symbols {
		if s.Value != 0 && elf.SectionIndex(s.Shndx) != elf.SHN_UNDEF && elf.ST_BIND(s.Info) != elf.STB_LOCAL {
			exports[text(l.names, s.Name)] = &l.symbols[i]
		}
	}
	return exports
}

// text reads a name from a table of them. No name of NVIDIA's is nearly as long as the bound.
func text(table []byte, at uint32) string {
	const longest = 256
	start := min(int(at), len(table))
	name, _, _ := bytes.Cut(table[start:min(start+longest, len(table))], []byte{0})
	return string(name)
}

func addText(table *[]byte, name string) (at uint32) {
	at, *table = uint32(len(*table)), append(append(*table, name...), 0)
	return at
}

func encode(value any) []byte {
	data, _ := binary.Append(nil, binary.LittleEndian, value) // package elf's types have fixed sizes
	return data
}
