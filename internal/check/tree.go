package check

import (
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/zclconf/go-cty/cty"

	"github.com/gpushare/gpushare/internal/jobspec"
)

type kind int

const (
	scalar kind = iota
	list
	object
	// block is an object that Nomad sends in a list, with the others of its name.
	block
)

// item is a block or a value of a job, with its line. HCL and JSON both become a tree of items.
type item struct {
	kind       kind
	key, label string
	line       int
	// value is a scalar's: a string, a float64, a bool or nil.
	value any
	// inner are the parts of the other kinds. Those of a list have the list's key.
	inner []*item
}

// itemOf takes the lines of a value's parts from its expression, which is nil where they are not written out.
func itemOf(key string, v cty.Value, expr hcl.Expression, line int) *item {
	it := &item{key: key, line: line}
	switch t := v.Type(); {
	case !v.IsKnown():
		it.value = jobspec.Unknown
	case v.IsNull():
	case t == cty.String:
		it.value = v.AsString()
	case t == cty.Bool:
		it.value = v.True()
	case t == cty.Number:
		it.value, _ = v.AsBigFloat().Float64()
	case t.IsObjectType() || t.IsMapType():
		it.kind = object
		written := map[string]hcl.KeyValuePair{}
		if expr != nil {
			pairs, _ := hcl.ExprMap(expr)
			for _, pair := range pairs {
				if name, _ := pair.Key.Value(nil); name.IsKnown() && !name.IsNull() && name.Type() == cty.String {
					written[name.AsString()] = pair
				}
			}
		}
		for name, inner := range v.Elements() {
			pair := written[name.AsString()]
			it.inner = append(it.inner, itemOf(name.AsString(), inner, pair.Value, lineOf(pair.Key, line)))
		}
	default:
		it.kind = list
		written := make([]hcl.Expression, v.LengthInt())
		if expr != nil {
			exprs, _ := hcl.ExprList(expr)
			copy(written, exprs)
		}
		for i, inner := range v.AsValueSlice() {
			it.inner = append(it.inner, itemOf(key, inner, written[i], lineOf(written[i], line)))
		}
	}
	return it
}

func lineOf(expr hcl.Expression, otherwise int) int {
	if expr == nil {
		return otherwise
	}
	return expr.Range().Start.Line
}

// all returns the parts that have one of the keys, which are HCL's and JSON's names for the same thing. A list gives its items.
func (it *item) all(keys ...string) (found []*item) {
	for _, inner := range it.inner {
		for _, key := range keys {
			switch {
			case !strings.EqualFold(inner.key, key), inner.kind == scalar && inner.value == nil:
			case inner.kind == list:
				found = append(found, inner.inner...)
			default:
				found = append(found, inner)
			}
		}
	}
	return found
}

// first returns an empty item on this one's line if there is none.
func (it *item) first(keys ...string) *item {
	return append(it.all(keys...), &item{line: it.line})[0]
}

func (it *item) text(keys ...string) string {
	text, _ := jobspec.Text(it.first(keys...).value)
	return text
}

// plain gives the item as Nomad's API takes it.
func (it *item) plain() any {
	switch it.kind {
	case scalar:
		return it.value
	case list:
		items := []any{}
		for _, inner := range it.inner {
			items = append(items, inner.plain())
		}
		return items
	}
	values := map[string]any{}
	for _, inner := range it.inner {
		if earlier, _ := values[inner.key].([]any); inner.kind == block {
			values[inner.key] = append(earlier, inner.plain())
		} else {
			values[inner.key] = inner.plain()
		}
	}
	if it.label != "" {
		return map[string]any{it.label: []any{values}}
	}
	return values
}

// walk visits every part, with its key as messages write it: "gpu.memory".
func (it *item) walk(prefix string, visit func(key string, part *item)) {
	for _, inner := range it.inner {
		visit(prefix+inner.key, inner)
		if inner.kind == list {
			inner.walk(prefix, visit)
		} else {
			inner.walk(prefix+inner.key+".", visit)
		}
	}
}
