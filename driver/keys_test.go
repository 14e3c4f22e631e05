package driver

import "reflect"

// keysOf lists every attribute of a config struct, with the names of its blocks before it: "gpu.memory".
func keysOf[T any]() []string { return keysIn(reflect.TypeFor[T](), "") }

func keysIn(block reflect.Type, prefix string) (keys []string) {
	for _, field := range reflect.VisibleFields(block) {
		key, inner := field.Tag.Get("json"), field.Type
		if inner.Kind() == reflect.Pointer || inner.Kind() == reflect.Slice {
			inner = inner.Elem()
		}
		switch {
		case key == "":
		case inner.Kind() == reflect.Struct:
			keys = append(keys, keysIn(inner, prefix+key+".")...)
		default:
			keys = append(keys, prefix+key)
		}
	}
	return keys
}
