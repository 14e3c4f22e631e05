package nomadstate

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/vmihailenco/msgpack/v5"
	"go.etcd.io/bbolt"
)

// readTries allows for copies that the agent's writes have torn.
const readTries = 3

// Reserver describes the task for which the agent, this process's parent, reserves an instance: its driver, and the
// instances of all its `device` blocks. Both are empty if the agent has no database, as with -dev, or it cannot be read.
func Reserver(instance string) (driver string, instances []string) {
	// A device plugin is told no folder of the agent's.
	files, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", os.Getppid()))
	for _, file := range files {
		if path, _ := os.Readlink(file); filepath.Base(path) != "state.db" {
			continue
		}
		for range readTries {
			if driver, instances, err := reserverIn(file, instance); err == nil {
				return driver, instances
			}
		}
	}
	return "", nil
}

type allocation struct {
	CreateIndex        uint64
	TaskGroup          string
	AllocatedResources struct {
		Tasks map[string]struct {
			Devices []struct{ DeviceIDs []string }
		}
	}
	Job struct {
		TaskGroups []struct {
			Name  string
			Tasks []struct{ Name, Driver string }
		}
	}
}

// reserverIn takes the newest allocation with the instance, since those that have ended stay in the database.
func reserverIn(path, instance string) (driver string, instances []string, err error) {
	var newest uint64
	err = view(path, func(all *bbolt.Bucket) {
		_ = all.ForEachBucket(func(id []byte) error {
			var entry struct{ Alloc allocation }
			stored := all.Bucket(id).Get([]byte("alloc"))
			if !bytes.Contains(stored, []byte(instance)) || msgpack.Unmarshal(stored, &entry) != nil || entry.Alloc.CreateIndex < newest {
				return nil
			}
			for task, resources := range entry.Alloc.AllocatedResources.Tasks {
				var own []string
				for _, block := range resources.Devices {
					own = append(own, block.DeviceIDs...)
				}
				if slices.Contains(own, instance) {
					newest, driver, instances = entry.Alloc.CreateIndex, entry.Alloc.driverOf(task), own
				}
			}
			return nil
		})
	})
	return driver, instances, err
}

func (a allocation) driverOf(task string) string {
	for _, group := range a.Job.TaskGroups {
		for _, t := range group.Tasks {
			if group.Name == a.TaskGroup && t.Name == task {
				return t.Driver
			}
		}
	}
	return ""
}
