package sandbox

import (
	"cmp"
	"encoding/binary"
	"errors"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// The kernel's form of a POSIX access control list: a version, then entries in the order of these tags.
const (
	aclName    = "system.posix_acl_access"
	aclVersion = 2

	aclOwner, aclUser, aclGroup, aclMask, aclOther = 0x01, 0x02, 0x04, 0x10, 0x20

	// maxACL keeps a list inside one block of the disk. A user that is dropped gets back in at its next start.
	maxACL = 256
)

type aclEntry struct {
	Tag, Permissions uint16
	ID               uint32
}

// grant gives a user these permissions on a file, beside its owner.
func grant(path string, uid int, permissions uint32) error {
	entries, err := readACL(path)
	if err != nil {
		return err
	}
	wanted := aclEntry{aclUser, uint16(permissions), uint32(uid)}
	entries = slices.DeleteFunc(entries, func(e aclEntry) bool { return e.Tag == aclUser && e.ID == wanted.ID })
	if len(entries) >= maxACL && entries[1].Tag == aclUser {
		entries = slices.Delete(entries, 1, 2)
	}
	// The mask bounds every entry but the owner's and the others'.
	entries[slices.IndexFunc(entries, func(e aclEntry) bool { return e.Tag == aclMask })].Permissions |= wanted.Permissions
	entries = append(entries, wanted)
	slices.SortFunc(entries, func(a, b aclEntry) int { return cmp.Or(cmp.Compare(a.Tag, b.Tag), cmp.Compare(a.ID, b.ID)) })
	value, _ := binary.Append(binary.LittleEndian.AppendUint32(nil, aclVersion), binary.LittleEndian, entries) // their size is fixed
	return os.NewSyscallError("setxattr", unix.Setxattr(path, aclName, value, 0))
}

// readACL gives a file with no list the one that its mode stands for. The result always has a mask.
func readACL(path string) ([]aclEntry, error) {
	value := make([]byte, 64<<10)
	n, err := unix.Getxattr(path, aclName, value)
	if err == nil {
		entries := make([]aclEntry, (n-4)/binary.Size(aclEntry{}))
		if _, err = binary.Decode(value[4:n], binary.LittleEndian, entries); slices.ContainsFunc(entries, func(e aclEntry) bool { return e.Tag == aclMask }) {
			return entries, err
		}
	} else if !errors.Is(err, unix.ENODATA) {
		return nil, os.NewSyscallError("getxattr", err)
	}
	var file unix.Stat_t
	err = unix.Stat(path, &file)
	bits := func(shift int) uint16 { return uint16(file.Mode >> shift & 0o7) }
	return []aclEntry{{aclOwner, bits(6), 0}, {aclGroup, bits(3), 0}, {aclMask, bits(3), 0}, {aclOther, bits(0), 0}}, err
}
