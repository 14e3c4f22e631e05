package node

import (
	"encoding/base64"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpushare/gpushare/internal/sandbox"
)

// hidesTaskAPI decides whether the task may have Nomad's socket, which would
// undo the isolation of a task that is kept off the host's network.
func (t *Task) hidesTaskAPI() bool {
	switch {
	case t.Job.TaskAPI != nil:
		return !*t.Job.TaskAPI
	case !t.Job.NoNetwork && t.node.config.AllowHostNetwork:
		return false
	default:
		// A task that has run could have written itself an identity, so only what was there before counts.
		return sandbox.TaskAPIWasHidden(t.Task.Dir()) || !t.hasIdentity()
	}
}

// hasIdentity looks for what an `identity` block with `env` or `file` brings: a token that names this allocation.
func (t *Task) hasIdentity() bool {
	tokens := []string{t.Task.Env["NOMAD_TOKEN"], sandbox.ReadSecret(t.Task.AllocDir, t.Task.Name, "nomad_token")}
	return slices.ContainsFunc(tokens, func(token string) bool {
		var claims struct {
			Alloc string `json:"nomad_allocation_id"`
		}
		parts := strings.Split(token, ".")
		if len(parts) != 3 {
			return false
		}
		payload, err := base64.RawURLEncoding.DecodeString(parts[1])
		return err == nil && json.Unmarshal(payload, &claims) == nil && claims.Alloc == t.Task.AllocID
	})
}

// hideTaskAPI returns what an attempt must mount to keep it hidden.
func (t *Task) hideTaskAPI() ([]sandbox.Mount, error) {
	if t.Task.AllocDir == "" || !t.hidesTaskAPI() {
		return nil, nil
	}
	return []sandbox.Mount{sandbox.TaskAPICover(t.Task.Dir())}, sandbox.HideTaskAPI(t.Task.AllocDir, t.Task.Name)
}

// unmountTaskAPI is for a task that has ended. It leaves the mount to a later start of the task that is running.
func (t *Task) unmountTaskAPI() {
	succeeded := slices.ContainsFunc(t.node.allTasks(), func(other *Task) bool {
		v := other.view.Load()
		return v.Phase == running && v.who().Lineage() == t.who().Lineage()
	})
	if t.Task.AllocDir != "" && !succeeded {
		sandbox.UnmountTaskAPI(t.Task.Dir())
	}
}

// coverConsul keeps a task with no network from the sockets to Consul that Nomad
// makes in /alloc/tmp for a service mesh. Its neighbours in the group need them,
// so it gets its own /tmp in the place of that folder.
func (t *Task) coverConsul() []sandbox.Mount {
	entries, _ := os.ReadDir(filepath.Join(t.Task.AllocDir, "alloc", "tmp")) // no folder, no socket
	if !t.Job.NoNetwork || !slices.ContainsFunc(entries, func(e os.DirEntry) bool { return strings.HasPrefix(e.Name(), "consul_") }) {
		return nil
	}
	return []sandbox.Mount{{Source: filepath.Join(t.Task.Dir(), "tmp"), Target: "/alloc/tmp"}}
}
