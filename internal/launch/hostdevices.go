package launch

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/sandbox"
)

// deviceFolders has a folder for each character device, named by its numbers.
var deviceFolders = "/sys/dev/char"

// MatchHostDevices gives the nodes that one pattern of host_devices stands for now.
// It leaves out what no task may have, and the error names the first such match.
func (m Machine) MatchHostDevices(pattern string) (devices []sandbox.Device, refusal error) {
	refuse := func(format string, args ...any) {
		refusal = cmp.Or(refusal, fmt.Errorf("host_devices = %q %s", pattern, fmt.Sprintf(format, args...)))
	}
	const example, ofCards = `such as "/dev/infiniband/uverbs*"`, "matches %s, which would give every task a card or a MIG instance: name only other devices"
	paths, err := filepath.Glob(filepath.Clean(pattern))
	if err != nil || m.inTask(pattern) == "" {
		refuse("must be a path or a pattern in /dev, %s", example)
		return nil, refusal
	}
	// These need not exist yet, as NVIDIA's driver makes its nodes at their first use.
	for _, path := range []string{"/dev/nvidia0", "/dev/nvidia-caps/nvidia-cap1"} {
		if matches, _ := filepath.Match(m.inTask(pattern), path); matches {
			refuse(ofCards, path)
		}
	}
	cards := m.cardNumbers()
	for _, path := range paths {
		switch info, err := os.Stat(path); {
		case err != nil: // it has just gone, or is a link to nothing
		case info.IsDir() && path != filepath.Clean(pattern): // udev keeps folders of links beside the nodes
		case info.Mode()&fs.ModeCharDevice == 0:
			refuse("matches %s, which is no character device: name the nodes themselves, %s", path, example)
		case slices.Contains(cards, numberOf(info)) || driverOf(numberOf(info)) == "nvidia":
			refuse(ofCards, path)
		default:
			devices = append(devices, sandbox.Device{Source: path, Target: m.inTask(path), Permissions: "rw"})
		}
	}
	return devices, refusal
}

// inTask is where a task sees a path of the host's /dev or dev_root. It is empty for any other path.
func (m Machine) inTask(path string) string {
	for _, root := range []string{m.DevRoot, "/dev"} {
		if name, within := strings.CutPrefix(filepath.Clean(path), filepath.Clean(root)+"/"); within {
			return "/dev/" + name
		}
	}
	return ""
}

// cardNumbers are the device numbers of all cards and MIG capabilities. A link or a copy of a node has the same.
func (m Machine) cardNumbers() (numbers []uint64) {
	for _, root := range []string{m.DevRoot, "/dev"} {
		for _, pattern := range []string{"nvidia[0-9]*", "nvidia-caps/*"} {
			paths, _ := filepath.Glob(filepath.Join(root, pattern))
			for _, path := range paths {
				if info, err := os.Stat(path); err == nil {
					numbers = append(numbers, numberOf(info))
				}
			}
		}
	}
	return numbers
}

func numberOf(node fs.FileInfo) uint64 { return node.Sys().(*syscall.Stat_t).Rdev }

// driverOf names the kernel's driver of the hardware behind a node. A card's nodes in /dev/dri are known only by that.
func driverOf(number uint64) string {
	link, _ := os.Readlink(fmt.Sprintf("%s/%d:%d/device/driver", deviceFolders, unix.Major(number), unix.Minor(number)))
	return filepath.Base(link)
}
