package image

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"time"
)

// grantLife is how long a revoked password still opens a cached image. Within
// it, a sweep of short tasks asks the registry only once.
const grantLife = 10 * time.Minute

// requestKey is equal for requests that must get the same answer.
type requestKey struct {
	name    string // a hash of the reference
	account string // a hash of the credentials; empty with none
}

func newRequestKey(ref reference, req Request) requestKey {
	if ref.remote == nil {
		return requestKey{name: hashOf(req.TaskDir, ref.archive)}
	}
	key := requestKey{name: hashOf(ref.remote.Name())}
	if req.Username != "" || req.Password != "" {
		key.account = hashOf(req.Username, req.Password)
	}
	return key
}

func hashOf(parts ...string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", parts))
	return hex.EncodeToString(sum[:])
}

// grants remembers which image a registry gave to whom, so that the same request
// needs no round trip. What it gave to anyone is kept on disk. What it gave to an
// account is kept briefly and in memory, so no trace of a password is stored.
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
	if key.account == "" {
		return g.disk.readName(key.name)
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
	return nil
}

func (g grants) forget(key requestKey) error {
	if key.account == "" {
		return g.disk.removeName(key.name)
	}
	delete(g.private, key)
	return nil
}
