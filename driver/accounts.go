package driver

import (
	"cmp"
	"slices"

	"github.com/gpushare/gpushare/internal/account"
	"github.com/gpushare/gpushare/internal/jobspec"
	"github.com/gpushare/gpushare/internal/sandbox"
)

// readAccounts looks nothing up: the directory may answer only after the agent has started.
func (b agentBlock) readAccounts(r *jobspec.Reader) account.Policy {
	for _, rule := range b.Accounts {
		unknown := func(namespace string) bool {
			return namespace != account.OwnNamespace && !namespaceName.MatchString(namespace)
		}
		switch what := cmp.Or(rule.Name, rule.Group); {
		case (rule.Name == "") == (rule.Group == ""):
			r.Failf("an `account` block has name = %q and group = %q: set exactly one of them", rule.Name, rule.Group)
		case rule.Name == sandbox.Nobody.Name:
			r.Failf("account.name = %q cannot be bound, as any job may run as it: name another account", what)
		case len(rule.Namespaces) == 0 || slices.ContainsFunc(rule.Namespaces, unknown):
			r.Failf(`the account block for %q has namespaces = %q: list their names, "$name" for the one named as the account, or "*" for all`, what, rule.Namespaces)
		}
	}
	return account.Policy{Allowed: b.AllowedUsers, Rules: b.Accounts}
}

func (b agentBlock) readMaxPriority(r *jobspec.Reader) map[string]int {
	limits := map[string]int{}
	for _, block := range b.MaxPriority {
		for namespace, text := range block {
			if !namespaceName.MatchString(namespace) {
				r.Failf(`max_priority has the key %q: write a namespace's whole name, or "*" for all others`, namespace)
			}
			limits[namespace] = r.Whole("max_priority."+namespace, cmp.Or(text, " "), 0, 1, jobspec.MaxPriority)
		}
	}
	return limits
}
