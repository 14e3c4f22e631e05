package node

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/account"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/sandbox"
)

// Each job has a block of ids on the node, so that its tasks can use what its earlier ones wrote. The
// first is the job's user, and root in an image. The others are an image's other users.
// The job's name picks the block, which is therefore the same on most nodes. A symlink in
// state_dir/users says whose a block is, and its time says when it was last used.

const (
	blockSize = sandbox.IDs + 1
	// The blocks fill the upper half of the ids that all programs can handle. The last
	// quarter is for dispatches, whose numbers would otherwise crowd out the lasting jobs.
	lastingBlocks, passingBlocks = 12288, 4000
	// triedBlocks is how many a job looks at before it takes the one that has been idle longest.
	triedBlocks = 32
)

// jobUser must be called with n.starting held.
func (n *Node) jobUser(t nomadplugin.Task, job Job) (sandbox.User, error) {
	name, from, blocks := t.JobID, 0, lastingBlocks
	switch {
	case t.ParentID != "" && job.NoNetwork:
		// Such as submissions to be graded, which must not be able to open each other's files.
		from, blocks = lastingBlocks, passingBlocks
	case t.ParentID != "":
		name = t.ParentID
	}
	sum := sha256.Sum256([]byte(t.Namespace + "/" + name))
	var candidates []int
	for i := range triedBlocks {
		candidates = append(candidates, sandbox.FirstJobID+(from+(int(binary.BigEndian.Uint16(sum[:]))+i)%blocks)*blockSize)
	}
	first, err := n.claimBlock(hex.EncodeToString(sum[:]), candidates)
	if err != nil {
		return sandbox.User{}, nomadplugin.Recoverable(fmt.Errorf("giving the job its user: %w", err))
	}
	u := madeUpUser(first)
	u.FirstID = first
	return u, nil
}

// claimBlock returns the first id of the owner's block, which is one of the candidates.
func (n *Node) claimBlock(owner string, candidates []int) (int, error) {
	dir := filepath.Join(n.config.StateDir, "users")
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return 0, err
	}
	link := func(first int) string { return filepath.Join(dir, strconv.Itoa(first)) }
	best, bestUsed := 0, time.Now()
	for _, first := range candidates {
		holder, err := os.Readlink(link(first))
		if holder == owner {
			return first, unix.Lutimes(link(first), nil)
		}
		switch unclaimed, unknown := account.Unclaimed(first); {
		case unknown != nil:
			return 0, unknown
		case !unclaimed || n.runsBlock(first):
		case errors.Is(err, fs.ErrNotExist):
			// No link is ever left out, so the owner has none further on.
			return first, os.Symlink(owner, link(first))
		default:
			if info, err := os.Lstat(link(first)); err == nil && info.ModTime().Before(bestUsed) {
				best, bestUsed = first, info.ModTime()
			}
		}
	}
	if best == 0 {
		return 0, errors.New("all the ids that it could have are in use")
	}
	return best, errors.Join(os.Remove(link(best)), os.Symlink(owner, link(best)))
}

func (n *Node) runsBlock(first int) bool {
	return slices.ContainsFunc(n.allTasks(), func(t *Task) bool {
		v := t.view.Load()
		return v.Phase != ended && v.User.FirstID == first
	})
}
