package sandbox

import (
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/fscommon"

	"github.com/gpushare/gpushare/internal/size"
)

// userTick is the unit of cpuacct.stat.
const userTick = 10 * time.Millisecond

// Usage is CPU time so far, and RAM in bytes.
type Usage struct {
	User, System      time.Duration
	RSS, Cache, Total uint64
}

// Usage is zero while no attempt runs. Nomad may ask each second for each task,
// so it reads three files where a manager's Stats would read dozens.
func (c Cgroup) Usage() Usage {
	if cgroups.IsCgroup2UnifiedMode() {
		dir := path.Join(cgroupMount, c.Path)
		user, system := readPair(dir, "cpu.stat", "user_usec", "system_usec")
		rss, cache := readPair(dir, "memory.stat", "anon", "file")
		total, _ := fscommon.GetCgroupParamUint(dir, "memory.current")
		return Usage{time.Duration(user) * time.Microsecond, time.Duration(system) * time.Microsecond, rss, cache, total}
	}
	memory := path.Join(cgroupMount, "memory", c.Path)
	user, system := readPair(path.Join(cgroupMount, "cpuacct", c.Path), "cpuacct.stat", "user", "system")
	rss, cache := readPair(memory, "memory.stat", "rss", "cache")
	total, _ := fscommon.GetCgroupParamUint(memory, "memory.usage_in_bytes")
	return Usage{time.Duration(user) * userTick, time.Duration(system) * userTick, rss, cache, total}
}

// memory gives the memory controller's folder, and of two names the one that this version of cgroups has.
func (c Cgroup) memory(v1, v2 string) (dir, name string) {
	if cgroups.IsCgroup2UnifiedMode() {
		return path.Join(cgroupMount, c.Path), v2
	}
	return path.Join(cgroupMount, "memory", c.Path), v1
}

// heldRAM is what the kernel cannot take back. The cache's figure includes files in RAM, such as those in /dev/shm.
func (c Cgroup) heldRAM() size.MiB {
	dir, key := c.memory("cache", "file")
	cache, files := readPair(dir, "memory.stat", key, "shmem")
	return size.FromBytes(max(c.Usage().Total+files, cache) - cache)
}

func (c Cgroup) setMemoryLimit(limit size.MiB) error {
	dir, file := c.memory("memory.limit_in_bytes", "memory.max")
	return cgroups.WriteFile(dir, file, strconv.FormatInt(limit.Bytes(), 10))
}

// readPair reads two of a file's "key value" lines. What is missing is 0.
func readPair(dir, file, firstKey, secondKey string) (first, second uint64) {
	text, _ := cgroups.ReadFile(dir, file)
	for line := range strings.Lines(text) {
		switch key, value, _ := fscommon.ParseKeyValue(strings.TrimSpace(line)); key {
		case firstKey:
			first = value
		case secondKey:
			second = value
		}
	}
	return first, second
}
