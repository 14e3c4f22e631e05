package limiter

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"io"
	"slices"
)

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
func readLibrary(file io.ReaderAt, arch string) (*library, error) {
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
	machine := map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}[arch]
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
