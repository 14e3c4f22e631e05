package sandbox

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// deletedFiles adds up those on Nomad's disk that the attempt's processes have open or mapped.
func (a *attempt) deletedFiles() (use DiskUse) {
	var disk unix.Stat_t
	if unix.Stat(a.task.AllocDir, &disk) != nil {
		return use
	}
	seen := map[[2]uint64]bool{}
	pids, _ := a.Cgroup.Pids() // the next measurement tries again
	for _, pid := range pids {
		for _, link := range heldBy(pid) {
			// The path is as the task sees it.
			path, err := os.Readlink(link)
			if err != nil || !strings.HasSuffix(path, " (deleted)") || a.inVolume(path) {
				continue
			}
			var (
				file unix.Stat_t
				on   unix.Statfs_t
			)
			if unix.Stat(link, &file) != nil || unix.Statfs(link, &on) != nil || file.Nlink > 0 || seen[[2]uint64{file.Dev, file.Ino}] {
				continue
			}
			if file.Dev == disk.Dev || on.Type == unix.OVERLAYFS_SUPER_MAGIC {
				seen[[2]uint64{file.Dev, file.Ino}] = true
				use.Bytes, use.Files = use.Bytes+file.Blocks*512, use.Files+1
			}
		}
	}
	return use
}

func (a *attempt) inVolume(path string) bool {
	within := func(m Mount) bool { return !m.ReadOnly && strings.HasPrefix(path, m.Target+"/") }
	// A mount of the task's own folders can lie inside a volume.
	own := func(m Mount) bool { return within(m) && strings.HasPrefix(m.Source, a.task.AllocDir+"/") }
	return slices.ContainsFunc(a.Mounts, within) && !slices.ContainsFunc(a.Mounts, own) && !slices.ContainsFunc(a.Options.Binds, within)
}

// heldBy lists the links in /proc to a process's files. A thread can have files of its own, and can outlive the first.
func heldBy(pid int) (links []string) {
	const sameFiles = 2                                         // KCMP_FILES
	threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid)) // it may have ended
	for _, thread := range threads {
		tid, _ := strconv.Atoi(thread.Name())
		if differs, _, errno := unix.Syscall6(unix.SYS_KCMP, uintptr(pid), uintptr(tid), sameFiles, 0, 0, 0); tid != pid && errno == 0 && differs == 0 {
			continue
		}
		open, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", tid))
		links = append(links, open...)
		// Reading this is far quicker than following each of a framework's thousands of mappings.
		maps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", tid))
		for line := range strings.Lines(string(maps)) {
			var from, to uint64
			if strings.HasSuffix(line, " (deleted)\n") {
				_, _ = fmt.Sscanf(line, "%x-%x", &from, &to)
				links = append(links, fmt.Sprintf("/proc/%d/map_files/%x-%x", tid, from, to))
			}
		}
	}
	return links
}
