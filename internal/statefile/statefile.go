// Package statefile reads and replaces the small JSON files in state_dir, and reaches the sockets there.
package statefile

import (
	"encoding/json"
	"fmt"
	"os"
)

// Write replaces the file atomically. It does not wait for the disk: these
// files describe processes, and mean nothing after a power cut. Each file has
// one writer.
func Write(path string, value any) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	if err := os.WriteFile(path+".new", text, 0o600); err != nil {
		_ = os.Remove(path + ".new") // a full disk leaves an empty file
		return err
	}
	return os.Rename(path+".new", path)
}

// Read decodes the file.
func Read[T any](path string) (T, error) {
	var value T
	text, err := os.ReadFile(path)
	if err != nil {
		return value, err
	}
	if err := json.Unmarshal(text, &value); err != nil {
		return value, fmt.Errorf("%s is damaged: %w", path, err)
	}
	return value, nil
}
