package image

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"time"

	"github.com/gpushare/gpushare/internal/imageref"
)

// grantLife is how long a revoked password still opens a cached image. Within
// it, a sweep of short tasks asks the registry only once.
const grantLife = 10 * time.Minute

// requestKey is equal for requests that must get the same answer.
type requestKey struct {
	name    string // a hash of the reference
	account string // a hash of the credentials; empty with none
	// ofNode is true if the job brought no credentials, and so uses the node's.
	ofNode bool
}

func newRequestKey(ref imageref.Reference, taskDir string, who account) requestKey {
	if ref.Remote == nil {
		return requestKey{name: hashOf(taskDir, fmt.Sprintf("%q", ref.Archives))}
	}
	_, ofNode := who.(nodeAccount)
	return requestKey{name: hashOf(ref.Remote.Name()), account: who.hash(), ofNode: ofNode}
}

// public is the same request with no credentials at all.
func (k requestKey) public() requestKey { return requestKey{name: k.name} }

func hashOf(parts ...string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", parts))
	return hex.EncodeToString(sum[:])
}

// grants remembers which image a registry gave to whom, so that the same request
// needs no round trip. What it gave to anyone is kept on disk. What it gave to an
// account is kept briefly and in memory, so no trace of a password is stored.
// That goes for the node's own logins too: their images close when they are taken away.
type grants struct {
	disk    disk
	private map[requestKey]grant
}

type grant struct {
	id      string
	expires time.Time
}

// lookup returns an image's ID, or "".
func (g grants) lookup(key requestKey, now time.Time) string {
	// What is open to anyone needs none of the node's logins, even if they are broken.
	if key.account == "" || key.ofNode {
		if id := g.disk.readName(key.name); id != "" {
			return id
		}
	}
	if known := g.private[key]; now.Before(known.expires) {
		return known.id
	}
	return ""
}

func (g grants) remember(key requestKey, id string, now time.Time) error {
	if key.account == "" {
		return g.disk.writeName(key.name, id)
	}
	maps.DeleteFunc(g.private, func(_ requestKey, old grant) bool { return now.After(old.expires) })
	g.private[key] = grant{id, now.Add(grantLife)}
	// The tag has moved, and lookup would go on finding the old image first.
	if key.ofNode && g.disk.readName(key.name) != id {
		return g.disk.removeName(key.name)
	}
	return nil
}

// forget undoes all that lookup would find.
func (g grants) forget(key requestKey) error {
	delete(g.private, key)
	if key.account == "" || key.ofNode {
		return g.disk.removeName(key.name)
	}
	return nil
}
