package account

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/user"
	"path"
	"slices"
	"strconv"
)

// OwnNamespace, in a rule's namespaces, is the namespace that is named as the account.
const OwnNamespace = "$name"

// Rule is an `account` block. It has either a Name or a Group.
type Rule struct {
	Name       string   `json:"name"`
	Group      string   `json:"group"`
	Namespaces []string `json:"namespaces"`
	Home       bool     `json:"home"`
}

// Policy says which namespaces may run as which of the host's accounts.
type Policy struct {
	// Allowed accounts are open to all namespaces, unless a rule binds them.
	Allowed []string
	Rules   []Rule
}

// Account is one that a task may run as.
type Account struct {
	Name     string
	UID, GID int
	// Groups has the names of all its groups, by id. A group may have none.
	Groups map[int]string
	// Home and Shell are set only if the task gets the account's real home.
	Home, Shell string
}

// Refusal is the error for an account that the namespace may not have.
type Refusal struct{ error }

func refuse(format string, args ...any) error { return Refusal{fmt.Errorf(format, args...)} }

// Open returns the account that a job's `user` names, if the job's namespace may run as it.
func (p Policy) Open(name, namespace string) (Account, error) {
	allowed := slices.Contains(p.Allowed, name)
	notListed := refuse("user = %q is not in this node's allowed_users %q, nor in an `account` block: remove `user` from the task, or ask the operator to allow it", name, p.Allowed)
	noAccount := fmt.Errorf("user = %q has no account on this node: remove `user` from the task, or have the operator look for the account with `getent passwd`", name)
	if !allowed && len(p.Rules) == 0 {
		return Account{}, notListed
	}
	a, err := inTime(directory, func() (Account, error) {
		asked, err := withGroups(user.Lookup(name))
		switch unknown := errors.As(err, new(user.UnknownUserError)); {
		case unknown && !allowed && !slices.ContainsFunc(p.Rules, func(r Rule) bool { return r.Name == name }):
			return Account{}, Refusal{noAccount} // an image may have the name
		case unknown:
			return Account{}, noAccount
		case err != nil:
			return Account{}, fmt.Errorf("looking up user = %q: %w", name, err)
		}
		v, err := p.judge(asked, namespace)
		switch {
		case err != nil:
			return Account{}, fmt.Errorf("looking up user = %q: %w", name, err)
		case v.granted:
		case v.bound:
			return Account{}, refuse("user = %q is an account that this node keeps from the namespace %q: run the job in the account's own namespace, "+
				"or ask the operator to add this one to its `account` block", name, namespace)
		case v.missingGroup != "":
			return Account{}, refuse("user = %q may belong to the group %q of an `account` block, but the node does not know that group: "+
				"ask the operator to check it with `getent group`", name, v.missingGroup)
		case !allowed:
			return Account{}, notListed
		}
		return asked.account(v.home)
	})
	if err != nil || a.Home == "" {
		return a, err
	}
	return inTime(homes, func() (Account, error) { return a, a.checkHome() })
}

func (a Account) checkHome() error {
	// The dot has an automounter mount the home now. Where root may not enter, as on NFS, the account still may.
	if _, err := os.Stat(a.Home + "/."); !path.IsAbs(a.Home) || a.Home == "/" || err != nil && !os.IsPermission(err) {
		return fmt.Errorf("user = %q has the home %q, which is no folder below / on this node: ask the operator to make it, or to remove `home` from the `account` block", a.Name, a.Home)
	}
	return nil
}

// Unbound lists the allowed accounts that no block names. It looks nothing up, so a group may still bind some.
func (p Policy) Unbound() []string {
	return slices.DeleteFunc(slices.Clone(p.Allowed), func(name string) bool {
		return name == "nobody" || slices.ContainsFunc(p.Rules, func(r Rule) bool { return r.Name == name })
	})
}

// verdict is what the rules say of one account and one namespace.
type verdict struct {
	// bound is true if a rule covers the account's uid, under any name.
	bound bool
	// granted is true if a rule covers this very name, and lists the namespace. A second name for a uid may have other groups.
	granted bool
	home    bool
	// missingGroup is a rule's group that NSS does not know, as when its directory is down.
	missingGroup string
}

func (p Policy) judge(asked entry, namespace string) (v verdict, _ error) {
	// first is the name that the host itself gives the uid.
	first, err := withGroups(user.LookupId(asked.Uid))
	if err != nil {
		return v, err
	}
	for _, r := range p.Rules {
		var covers bool
		if r.Name != "" {
			named, err := user.Lookup(r.Name)
			if unless[user.UnknownUserError](err) != nil {
				return v, err
			}
			covers = err == nil && named.Username == asked.Username
			v.bound = v.bound || err == nil && named.Uid == asked.Uid
		} else if group, err := user.LookupGroup(r.Group); err != nil {
			v.missingGroup = r.Group
		} else {
			// Root is had only by name, whatever groups it is in.
			covers = slices.Contains(asked.groups, group.Gid) && asked.Uid != "0"
			v.bound = v.bound || slices.Contains(asked.groups, group.Gid) || slices.Contains(first.groups, group.Gid)
		}
		lists := func(n string) bool {
			return n == "*" || n == namespace || n == OwnNamespace && namespace == cmp.Or(r.Name, asked.Username)
		}
		if covers && slices.ContainsFunc(r.Namespaces, lists) {
			v.granted, v.home = true, v.home || r.Home
		}
	}
	return v, nil
}

func (e entry) account(realHome bool) (Account, error) {
	uid, badUID := strconv.Atoi(e.Uid)
	gid, badGID := strconv.Atoi(e.Gid)
	a := Account{Name: e.Username, UID: uid, GID: gid, Groups: map[int]string{}}
	for _, text := range e.groups {
		id, _ := strconv.Atoi(text) // os/user printed it
		a.Groups[id] = ""
		if group, err := user.LookupGroupId(text); err == nil {
			a.Groups[id] = group.Name
		}
	}
	if realHome {
		a.Home, a.Shell = path.Clean(e.HomeDir), cmp.Or(e.shell(), "/bin/sh")
	}
	return a, errors.Join(badUID, badGID)
}
