package cluster

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/go-version"
	"github.com/hashicorp/nomad/api"
)

// This file judges constraints as Nomad's scheduler does. What it does not know is unsure, and never no.

type kind int

const (
	unreadable kind = iota
	absent
	// loose is a node's text, which is ordered as a number if both sides are numbers.
	loose
	// A device's values have types, and those of different types do not compare at all.
	text
	number
	amount
	rate
	power
	clock
)

// operand is one side of a constraint.
type operand struct {
	kind kind
	text string
	// value is in bytes, bytes a second, watts or MHz.
	value float64
}

// variable splits "${attr.kernel.name}" into "attr" and "kernel.name".
func variable(target string) (scope, name string, ok bool) {
	inside, ok := strings.CutPrefix(target, "${")
	scope, name, _ = strings.Cut(strings.TrimSuffix(inside, "}"), ".")
	return scope, name, ok
}

func nodeMeets(n *api.Node, c *api.Constraint) answer {
	return meets(nodeOperand(n, c.LTarget), c.Operand, nodeOperand(n, c.RTarget))
}

func nodeOperand(n *api.Node, target string) operand {
	scope, name, isVariable := variable(target)
	if !isVariable {
		return operand{kind: loose, text: target}
	}
	if n == nil {
		return operand{}
	}
	value, set := map[string]map[string]string{
		"attr": n.Attributes, "meta": n.Meta,
		"node": {"unique.id": n.ID, "unique.name": n.Name, "datacenter": n.Datacenter, "class": n.NodeClass, "pool": n.NodePool},
	}[scope][name]
	switch {
	case set:
		return operand{kind: loose, text: value}
	case scope == "attr", scope == "meta":
		return operand{kind: absent}
	}
	return operand{}
}

func cardMeets(card *api.NodeDeviceResource, c *api.Constraint) answer {
	return meets(cardOperand(card, c.LTarget), c.Operand, cardOperand(card, c.RTarget))
}

func cardOperand(card *api.NodeDeviceResource, target string) operand {
	scope, name, isVariable := variable(target)
	if !isVariable {
		return parseOperand(target)
	}
	if scope != "device" {
		return operand{}
	}
	if value, known := map[string]string{"vendor": card.Vendor, "type": card.Type, "model": card.Name}[name]; known {
		return operand{kind: text, text: value}
	}
	key, isAttribute := strings.CutPrefix(name, "attr.")
	switch a := card.Attributes[key]; {
	case !isAttribute:
		return operand{}
	case a == nil:
		return operand{kind: absent}
	case a.StringVal != nil:
		return operand{kind: text, text: *a.StringVal}
	default:
		return parseOperand(a.String())
	}
}

// units are Nomad's, in which GB is not GiB. An amount followed by "/s" is a rate.
var units = map[string]operand{
	"": {kind: number, value: 1}, "kB": {kind: amount, value: 1e3}, "KB": {kind: amount, value: 1e3},
	"MB": {kind: amount, value: 1e6}, "GB": {kind: amount, value: 1e9}, "TB": {kind: amount, value: 1e12},
	"KiB": {kind: amount, value: 1 << 10}, "MiB": {kind: amount, value: 1 << 20}, "GiB": {kind: amount, value: 1 << 30}, "TiB": {kind: amount, value: 1 << 40},
	"mW": {kind: power, value: 1e-3}, "W": {kind: power, value: 1}, "kW": {kind: power, value: 1e3},
	"MHz": {kind: clock, value: 1}, "GHz": {kind: clock, value: 1e3},
}

func parseOperand(literal string) operand {
	rest, perSecond := strings.CutSuffix(literal, "/s")
	digits := strings.TrimRight(rest, "kKmMGTiBWHz")
	value, err := strconv.ParseFloat(strings.TrimSpace(digits), 64)
	switch unit, known := units[rest[len(digits):]]; {
	case err != nil || !known:
	case !perSecond:
		return operand{unit.kind, literal, value * unit.value}
	case unit.kind == amount:
		return operand{rate, literal, value * unit.value}
	}
	return operand{kind: text, text: literal}
}

func meets(left operand, operator string, right operand) answer {
	switch {
	case operator == api.ConstraintDistinctHosts:
		return yes // fit counts the nodes
	case operator == api.ConstraintDistinctProperty:
		return unsure
	case left.kind == unreadable, right.kind == unreadable:
		return unsure
	case operator == api.ConstraintAttributeIsSet, operator == api.ConstraintAttributeIsNotSet:
		return answerOf((left.kind != absent) == (operator == api.ConstraintAttributeIsSet))
	case left.kind == absent, right.kind == absent:
		return answerOf((operator == "!=" || operator == "not") && left.kind != right.kind)
	}
	alike, order := left.kind == right.kind, compare(left, right)
	equal := order == 0 && (left.kind != loose || left.text == right.text)
	switch operator {
	case "=", "==", "is":
		return answerOf(alike && equal)
	case "!=", "not":
		return answerOf(alike && !equal)
	case "<":
		return answerOf(alike && order < 0)
	case "<=":
		return answerOf(alike && order <= 0)
	case ">":
		return answerOf(alike && order > 0)
	case ">=":
		return answerOf(alike && order >= 0)
	}
	if right.kind >= number {
		return no
	}
	if left.kind > number || left.kind == number && operator != api.ConstraintVersion {
		return unsure
	}
	return matches(left.text, operator, right.text)
}

func compare(left, right operand) int {
	if left.kind == loose {
		if l, r := parseOperand(left.text), parseOperand(right.text); l.kind == number && r.kind == number {
			left, right = l, r
		}
	}
	if left.kind >= number {
		return cmp.Compare(left.value, right.value)
	}
	return cmp.Compare(left.text, right.text)
}

// matches has the operators that take text.
func matches(value, operator, pattern string) answer {
	has := func(item string) bool { return slices.Contains(items(value), item) }
	switch operator {
	case api.ConstraintRegex:
		matched, _ := regexp.MatchString(pattern, value) // a malformed pattern matches nothing
		return answerOf(matched)
	case api.ConstraintSetContains, api.ConstraintSetContainsAll:
		return answerOf(len(slices.DeleteFunc(items(pattern), has)) == 0)
	case api.ConstraintSetContainsAny:
		return answerOf(slices.ContainsFunc(items(pattern), has))
	case api.ConstraintVersion, api.ConstraintSemver:
		v, valueErr := version.NewVersion(value)
		wanted, patternErr := version.NewConstraint(pattern)
		// The two operators differ on versions such as 1.2.0-beta.
		if valueErr == nil && patternErr == nil && v.Prerelease() == "" {
			return answerOf(wanted.Check(v))
		}
	}
	return unsure
}

func items(list string) []string {
	all := strings.Split(list, ",")
	for i := range all {
		all[i] = strings.TrimSpace(all[i])
	}
	return all
}
