package driver

import (
	"errors"
	"fmt"
	"os/user"
	"slices"
	"strconv"
	"strings"

	"github.com/gpushare/gpushare/internal/image"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/sandbox"
)

const (
	dynamicPrefix = "nomad-"
	nobodyID      = 65534
	// firstFreeID is where ids that are not the system's begin.
	firstFreeID = 1000
)

var nobody = sandbox.User{Name: "nobody", UID: nobodyID, GID: nobodyID, Home: sandbox.Home}

// unclaimed reports whether an id is nobody's on this host, as a user or as a group.
func unclaimed(id int) bool {
	_, noUser := user.LookupId(strconv.Itoa(id))
	_, noGroup := user.LookupGroupId(strconv.Itoa(id))
	return id >= firstFreeID && id < 1<<31 && errors.As(noUser, new(user.UnknownUserIdError)) && errors.As(noGroup, new(user.UnknownGroupIdError))
}

// dynamicID reads a user that Nomad made up. A job can type such a name too, so it must be no real account's id.
func dynamicID(name string) (int, bool) {
	digits, dynamic := strings.CutPrefix(name, dynamicPrefix)
	id, err := strconv.Atoi(digits)
	return id, dynamic && err == nil && unclaimed(id)
}

func dynamicUser(id int) sandbox.User {
	return sandbox.User{Name: fmt.Sprint(dynamicPrefix, id), UID: id, GID: id, Home: sandbox.Home}
}

// userOf picks the task's user. Nomad itself would let a job name root.
func (c agentConfig) userOf(t nomadplugin.Task) (sandbox.User, error) {
	if id, dynamic := dynamicID(t.User); dynamic || t.User == "" {
		// Nomad can forget a dynamic user when it restarts, but the task's files are still that user's.
		if earlier, ran := sandbox.HomeOwner(t.Dir()); ran && unclaimed(earlier) {
			return dynamicUser(earlier), nil
		}
		if dynamic {
			return dynamicUser(id), nil
		}
		return nobody, nil
	}
	if t.User == nobody.Name {
		return nobody, nil
	}
	if !slices.Contains(c.allowedUsers, t.User) {
		return sandbox.User{}, errUserNotAllowed(t.User, c.allowedUsers)
	}
	return hostUser(t.User)
}

func hostUser(name string) (sandbox.User, error) {
	account, err := user.Lookup(name)
	if err != nil {
		return sandbox.User{}, errNoSuchUser(name, err)
	}
	groups, err := account.GroupIds()
	if err != nil {
		return sandbox.User{}, fmt.Errorf("listing the groups of user %q: %w", name, err)
	}
	var ids []int
	for _, text := range append([]string{account.Uid, account.Gid}, groups...) {
		id, err := strconv.Atoi(text)
		if err != nil {
			return sandbox.User{}, err
		}
		ids = append(ids, id)
	}
	return sandbox.User{Name: name, UID: ids[0], GID: ids[1], Groups: ids[2:], Home: sandbox.Home}, nil
}

// imageUser honours an image's USER where the job names none, unless that
// would let the image choose a host account that the job could not name.
func (c agentConfig) imageUser(img image.Image, t nomadplugin.Task, otherwise sandbox.User) sandbox.User {
	if _, dynamic := dynamicID(t.User); t.User != "" && !dynamic {
		return otherwise
	}
	u, err := sandbox.ImageUser(img.Rootfs, img.Config.User)
	if err != nil {
		return otherwise
	}
	if account, err := user.LookupId(strconv.Itoa(u.UID)); err == nil && slices.Contains(c.allowedUsers, account.Username) {
		u.GID, _ = strconv.Atoi(account.Gid) // always digits on Linux
		return u
	}
	if !unclaimed(u.UID) {
		return otherwise
	}
	if !unclaimed(u.GID) {
		u.GID = u.UID
	}
	return u
}
