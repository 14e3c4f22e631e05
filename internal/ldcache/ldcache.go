// Package ldcache adds libraries to glibc's /etc/ld.so.cache. A program that has reset its
// environment finds them only there. Running ldconfig would take longer than the rest of a task's start.
package ldcache

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"path"
	"runtime"
	"slices"
)

// Path is where glibc looks.
const Path = "/etc/ld.so.cache"

const (
	magic, oldMagic             = "glibc-ld.so.cache1.1", "ld.so-1.7.0"
	headerBytes, oldHeaderBytes = 48, 16
	entryBytes, oldEntryBytes   = 24, 12
)

// native marks a 64-bit library for this machine's glibc.
var native = map[string]uint32{"amd64": 0x0303, "arm64": 0x0a03}[runtime.GOARCH]

var order = binary.LittleEndian

type entry struct {
	flags      uint32
	name, path []byte
}

// With returns the cache with these files in it, each before any other of its name. A damaged cache counts as empty.
func With(cache []byte, files []string) []byte {
	var entries []entry
	for _, file := range files {
		entries = append(entries, entry{native, []byte(path.Base(file)), []byte(file)})
	}
	// The loader halves a list that runs from the last name to the first.
	lastFirst := func(a, b entry) int { return compareNames(b.name, a.name) }
	slices.SortFunc(entries, lastFirst)
	all := parse(cache)
	for _, e := range entries {
		at, _ := slices.BinarySearchFunc(all, e, lastFirst)
		all = slices.Insert(all, at, e)
	}

	out := slices.Grow(make([]byte, headerBytes+len(all)*entryBytes), len(cache))
	copy(out, magic)
	for i, e := range all {
		order.PutUint32(out[headerBytes+i*entryBytes:], e.flags)
		for field, text := range [][]byte{e.name, e.path} {
			order.PutUint32(out[headerBytes+i*entryBytes+4+4*field:], uint32(len(out)))
			out = append(append(out, text...), 0)
		}
	}
	order.PutUint32(out[len(magic):], uint32(len(all)))
	order.PutUint32(out[len(magic)+4:], uint32(len(out)-headerBytes-len(all)*entryBytes))
	return out
}

// parse leaves out the builds for particular processors, as each has a plain one beside it.
func parse(cache []byte) (entries []entry) {
	// Before glibc 2.32, a list in an older format comes first.
	if bytes.HasPrefix(cache, []byte(oldMagic)) && len(cache) >= oldHeaderBytes {
		end := oldHeaderBytes + int(order.Uint32(cache[oldHeaderBytes-4:]))*oldEntryBytes
		cache = cache[min((end+7)&^7, len(cache)):]
	}
	if !bytes.HasPrefix(cache, []byte(magic)) || len(cache) < headerBytes {
		return nil
	}
	// An image's cache could point every entry at one long text.
	const longestText, mostEntries = 1024, 20000
	text := func(offset []byte) []byte {
		start := min(int(order.Uint32(offset)), len(cache))
		text, _, _ := bytes.Cut(cache[start:min(start+longestText, len(cache))], []byte{0})
		return text
	}
	for i := range min(int(order.Uint32(cache[len(magic):])), (len(cache)-headerBytes)/entryBytes, mostEntries) {
		if e := cache[headerBytes+i*entryBytes:]; order.Uint64(e[16:]) == 0 {
			entries = append(entries, entry{order.Uint32(e), text(e[4:]), text(e[8:])})
		}
	}
	return entries
}

// compareNames orders as the loader does: numbers by their value, and after all else.
func compareNames(a, b []byte) int {
	for len(a) > 0 && len(b) > 0 {
		var x, y int
		x, a = nextPart(a)
		y, b = nextPart(b)
		if x != y {
			return cmp.Compare(x, y)
		}
	}
	return cmp.Compare(len(a), len(b))
}

// nextPart takes one character off a name, or one number, which ranks above every character.
func nextPart(name []byte) (rank int, rest []byte) {
	rest = bytes.TrimLeft(name, "0123456789")
	if len(rest) == len(name) {
		return int(name[0]), name[1:]
	}
	for _, digit := range name[:len(name)-len(rest)] {
		rank = 10*rank + int(digit-'0')
	}
	return 256 + rank, rest
}
