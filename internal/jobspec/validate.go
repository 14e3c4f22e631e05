package jobspec

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/agext/levenshtein"
	"github.com/vmihailenco/msgpack/v5"

	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/nomadplugin"
)

// This file checks a config before it is submitted. On a node, Nomad checks the keys and their types before the driver sees them.

// Unknown stands for a value that only the node knows. A message that quotes it is dropped.
const Unknown = "A VALUE THAT IS NOT KNOWN YET"

// Preview is Read for a task that is not on a node yet. The config is as Nomad's API takes it. Of the task, its ports
// and its network matter. devices stand for its `device` blocks, of which Type and Count matter.
func Preview(config map[string]any, t nomadplugin.Task, devices []fingerprint.Reservation) (j Job, mistakes Mistakes) {
	var r Reader
	packed, err := msgpack.Marshal(r.conformBlock("", config, reflect.TypeFor[Block]()))
	if err == nil {
		j, err = Read(packed, t, devices)
	}
	if !errors.As(err, &mistakes) && err != nil {
		r.Failf("%v", err)
	}
	return j, slices.DeleteFunc(append(r.mistakes, mistakes...), func(text string) bool { return strings.Contains(text, Unknown) })
}

func fieldsOf(block reflect.Type) map[string]reflect.Type {
	fields := map[string]reflect.Type{}
	for _, field := range reflect.VisibleFields(block) {
		if key := field.Tag.Get("json"); key != "" {
			fields[key] = field.Type
		}
	}
	return fields
}

func (r *Reader) conformBlock(prefix string, typed map[string]any, t reflect.Type) map[string]any {
	block, fields := map[string]any{}, fieldsOf(t)
	for _, name := range slices.Sorted(maps.Keys(typed)) {
		switch value := typed[name]; {
		case fields[name] != nil:
			block[name] = r.conform(prefix+name, value, fields[name])
		case RefusedKeys[prefix+name] == "":
			r.Failf("%s%s is not a key%s", prefix, name, suggest(prefix, name, fields))
		case value != Unknown:
			block[name] = value
		}
	}
	return block
}

// suggest names the key that was probably meant, in this block or in the one where it belongs.
func suggest(prefix, name string, fields map[string]reflect.Type) string {
	keys := slices.Sorted(maps.Keys(fields))
	distance := func(key string) int { return levenshtein.Distance(key, strings.ToLower(name), nil) }
	switch nearest := slices.MinFunc(keys, func(a, b string) int { return cmp.Compare(distance(a), distance(b)) }); {
	case name == "dynamic":
		return ": Nomad expands no `dynamic` block inside `config`, so write a list with `for`, as in mounts = [for m in var.mounts : {...}]"
	case fieldsOf(reflect.TypeFor[gpuBlock]())[name] != nil && prefix == "":
		return " here: move it into the `gpu` block"
	case fieldsOf(reflect.TypeFor[Block]())[name] != nil:
		return " here: move it to the top of `config`"
	case distance(nearest) <= min(3, len(name)/2):
		return fmt.Sprintf(": did you mean %s%s?", prefix, nearest)
	}
	return ": the keys there are " + strings.Join(keys, ", ")
}

// conform converts a value to the type of its key, as Nomad does. A value of a wrong type becomes unknown, so that it is told once.
func (r *Reader) conform(key string, value any, t reflect.Type) any {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	text, isScalar := Text(value)
	block, isMap := value.(map[string]any)
	v := reflect.ValueOf(value)
	isList, repeats := v.Kind() == reflect.Slice, t.Kind() == reflect.Slice && t.Elem().Kind() == reflect.Struct
	switch kind := t.Kind(); {
	case value == nil, text == Unknown && kind != reflect.String && kind != reflect.Bool:
		return nil
	case kind == reflect.String && isScalar:
		return text
	case kind == reflect.Bool && slices.Contains([]any{true, "true", "1", Unknown}, value):
		return true
	case kind == reflect.Bool && slices.Contains([]any{false, "false", "0"}, value):
		return false
	case kind == reflect.Struct && isMap:
		return r.conformBlock(key+".", block, t)
	case kind == reflect.Map && (isMap || v.Type() == t):
		conformed := map[string]any{}
		for name, inner := range v.Seq2() {
			conformed[name.String()] = r.conform(key+"."+name.String(), inner.Interface(), t.Elem())
		}
		return conformed
	case repeats && isMap:
		return r.conform(key, []any{block}, t)
	case kind == reflect.Slice && isList:
		items := []any{}
		for _, item := range v.Seq2() {
			if item := r.conform(key, item.Interface(), t.Elem()); item != nil {
				items = append(items, item)
			}
		}
		return items
	case kind == reflect.Struct && isList:
		if v.Len() > 1 {
			r.Failf("%s is there %d times: keep one block", key, v.Len())
		}
		var last any
		for _, item := range v.Seq2() {
			last = r.conform(key, item.Interface(), t)
		}
		return last
	}
	typed := key
	if isScalar {
		typed += " = " + shown(text)
	}
	r.Failf("%s must be %s", typed, describe(key, t))
	return r.conform(key, Unknown, t)
}

// Text gives a string, a number or a bool as HCL converts it to a string.
func Text(value any) (text string, isScalar bool) {
	switch v := reflect.ValueOf(value); {
	case v.CanFloat():
		return strconv.FormatFloat(v.Float(), 'f', -1, 64), true
	case v.CanInt(), v.CanUint(), v.Kind() == reflect.Bool, v.Kind() == reflect.String:
		return fmt.Sprint(value), true
	}
	return "", false
}

func describe(key string, t reflect.Type) string {
	switch {
	case t.Kind() == reflect.Bool:
		return "true or false"
	case t.Kind() == reflect.String:
		return "a string or a number, and not a list or a block"
	case t == reflect.TypeFor[[]string]():
		return `a list, as in ["a", "b"]`
	case t == reflect.TypeFor[nomadplugin.Maps]():
		return "a block, or a list of maps"
	}
	return "a block, as in " + key[strings.LastIndex(key, ".")+1:] + " { ... }"
}
