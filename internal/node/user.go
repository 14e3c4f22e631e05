package node

import (
	"cmp"
	"errors"
	"fmt"
	"os/user"
	"slices"
	"strconv"
	"strings"

	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/sandbox"
)

const (
	madeUpPrefix = "nomad-"
	// firstFreeID is where ids that are not the system's begin.
	firstFreeID = 1000
)

// unclaimed reports whether an id is nobody's on this host, as a user or as a group.
func unclaimed(id int) bool {
	_, noUser := user.LookupId(strconv.Itoa(id))
	_, noGroup := user.LookupGroupId(strconv.Itoa(id))
	return id >= firstFreeID && id < 1<<31 && errors.As(noUser, new(user.UnknownUserIdError)) && errors.As(noGroup, new(user.UnknownGroupIdError))
}

// madeUpID reads a name such as those of Nomad's dynamic users. A job can type one too, so it must be no real account's id, nor another job's.
func madeUpID(name string) (int, bool) {
	digits, madeUp := strings.CutPrefix(name, madeUpPrefix)
	id, err := strconv.Atoi(digits)
	return id, madeUp && err == nil && free(id)
}

// free reports whether any job may choose this id.
func free(id int) bool { return id < sandbox.FirstJobID && unclaimed(id) }

func madeUpUser(id int) sandbox.User {
	return sandbox.User{Name: fmt.Sprint(madeUpPrefix, id), UID: id, GID: id, Home: sandbox.Home}
}

// namesHostUser is false where the job's `user` is one of the image's.
func (c Config) namesHostUser(name string) bool {
	return name == sandbox.Nobody.Name || slices.Contains(c.AllowedUsers, name)
}

// userOf picks the task's user on the host. Nomad itself would let a job name root.
func (n *Node) userOf(t nomadplugin.Task, job Job) (sandbox.User, error) {
	own, err := n.jobUser(t, job)
	u := own
	id, madeUp := madeUpID(t.User)
	switch earlier, ran := sandbox.HomeOwner(t.Dir()); {
	case err != nil:
	case t.User == sandbox.Nobody.Name:
		u = sandbox.Nobody
	case n.config.namesHostUser(t.User):
		u, err = hostUser(t.User)
	case madeUp:
		u = madeUpUser(id)
	case t.User != "" && job.Image == "":
		err = errUserNotAllowed(t.User, n.config.AllowedUsers)
	case ran && free(earlier):
		// The task first ran as a dynamic user, under an earlier release, and its files are still that user's.
		u = madeUpUser(earlier)
	}
	u.FirstID = own.FirstID
	return u, err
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

// imageUser settles who the task is in its image: the job's `user`, or else the image's USER.
// Where that would be an account of the host's that the job could not name, a user namespace keeps them apart.
func (t *Task) imageUser() (sandbox.User, error) {
	host, c := t.User, t.node.config
	asked := t.Task.User
	if _, madeUp := madeUpID(asked); madeUp {
		asked = ""
	}
	if c.namesHostUser(asked) && asked != "root" {
		return host, nil
	}
	inside, err := sandbox.ImageUser(t.image.Rootfs, cmp.Or(asked, t.image.Config.User))
	if asked == "root" && err != nil {
		inside, err = sandbox.ImageUser(t.image.Rootfs, "0") // an image need not have accounts
	}
	if err != nil && asked != "" {
		return host, errNotInImage(asked)
	} else if err != nil {
		return host, nil
	}
	same, known := c.sameOnHost(inside, host.FirstID)
	if known {
		host = same
	}
	inside.Groups = slices.DeleteFunc(inside.Groups, func(gid int) bool { return gid == inside.GID || gid >= sandbox.IDs })
	plain := known && inside.GID == host.GID && len(inside.Groups) == 0 && inside.UID != 0
	// Root is had only by asking. With no FirstID, the supervisor is of a release that has no user namespaces.
	if plain || asked == "" && inside.UID == 0 || host.FirstID == 0 {
		return host, nil
	}
	switch err := sandbox.CheckUserNamespaces(t.image.Rootfs); {
	case err == nil:
		if host.Inside = &inside; !known {
			host.UID, host.GID = host.FirstID+min(inside.UID, sandbox.IDs), host.FirstID+min(inside.GID, sandbox.IDs)
		}
	case asked == "":
		t.event(notImagesUser(t.image.Config.User, err))
	case !known:
		return host, errNoUserNamespace(asked, err)
	}
	return host, nil
}

// sameOnHost gives an image's user its own id on the host too, where a job could have that. Volumes are often prepared for it.
func (c Config) sameOnHost(u sandbox.User, firstID int) (_ sandbox.User, may bool) {
	u.Groups, u.FirstID = nil, firstID
	if account, err := user.LookupId(strconv.Itoa(u.UID)); err == nil && slices.Contains(c.AllowedUsers, account.Username) {
		u.GID, _ = strconv.Atoi(account.Gid) // always digits on Linux
		return u, true
	}
	if !free(u.GID) {
		u.GID = u.UID
	}
	return u, free(u.UID)
}
