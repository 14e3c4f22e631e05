package jobspec

import (
	"errors"
	"fmt"
	"reflect"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/nomadplugin"
)

// Validate finds the mistakes in a config before it is submitted, with the node's messages. The config is as
// Nomad's API takes it. devices stand for the task's `device` blocks, of which Type and Count matter.
func Validate(config map[string]any, devices ...fingerprint.Reservation) error {
	var r Reader
	packed, err := msgpack.Marshal(r.conform("", config, reflect.TypeFor[Block]()))
	if err == nil {
		_, err = Read(packed, nomadplugin.Task{}, devices)
	}
	return errors.Join(r.Err(), err)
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

// conform converts a value to the type of its key, as Nomad's client does.
func (r *Reader) conform(key string, value any, t reflect.Type) any {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	switch v := reflect.ValueOf(value); {
	case value == nil:
		return nil
	case t.Kind() == reflect.Struct && v.Kind() == reflect.Slice && v.Len() == 1:
		return r.conform(key, v.Index(0).Interface(), t)
	case t.Kind() == reflect.Struct && v.Kind() == reflect.Map:
		block, fields := map[string]any{}, fieldsOf(t)
		for name, inner := range v.Seq2() {
			if field := fields[name.String()]; field != nil {
				block[name.String()] = r.conform(key+name.String()+".", inner.Interface(), field)
			} else if block[name.String()] = inner.Interface(); RefusedKeys[key+name.String()] == "" {
				r.Failf("there is no key %q", key+name.String())
			}
		}
		return block
	case t.Kind() == reflect.String && (v.CanInt() || v.CanFloat()):
		return fmt.Sprint(value)
	}
	return value
}
