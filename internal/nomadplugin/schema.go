package nomadplugin

import (
	"encoding/json"
	"fmt"
	"reflect"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/gpushare/gpushare/internal/nomadplugin/pb"
)

// Schema is the HCL that a config struct accepts. Keys are the json tags. A
// field is a string, a bool, a []string, a struct or pointer to one (a block),
// a slice of structs (repeated blocks), or Maps.
//
// Numbers are declared as strings. HCL converts them, and the plugin gets to
// explain `memory = 6` in its own words.
type Schema struct {
	config reflect.Type
	// anything are keys that take any value. In a repeated block, such a key would crash the agent.
	anything []string
}

// Maps is a block with keys of the user's choice, which may be repeated or written as a map.
type Maps []map[string]string

// Accepting adds keys that are not in the struct, so that the plugin rather than HCL gets to refuse them.
func (s Schema) Accepting(keys ...string) Schema { return Schema{s.config, keys} }

// SchemaOf returns the schema of the struct T.
func SchemaOf[T any]() Schema { return Schema{config: reflect.TypeFor[T]()} }

func (s Schema) spec() *pb.Spec {
	fields := map[string]*pb.Spec{}
	for _, field := range reflect.VisibleFields(s.config) {
		if key := field.Tag.Get("json"); key != "" {
			fields[key] = fieldSpec(key, field.Type)
		}
	}
	for _, key := range s.anything {
		fields[key] = attrSpec(key, "any")
	}
	return &pb.Spec{Kind: &pb.Spec_Object_{Object: &pb.Spec_Object{Fields: fields}}}
}

func fieldSpec(key string, t reflect.Type) *pb.Spec {
	block, isBlock := blockOf(t)
	switch {
	case isBlock && t.Kind() == reflect.Slice:
		return &pb.Spec{Kind: &pb.Spec_BlockList_{BlockList: &pb.Spec_BlockList{Name: key, Nested: block.spec()}}}
	case isBlock:
		return &pb.Spec{Kind: &pb.Spec_Block_{Block: &pb.Spec_Block{Name: key, Nested: block.spec()}}}
	case t == reflect.TypeFor[Maps]():
		return attrSpec(key, "list(map(string))")
	case t.Kind() == reflect.Slice:
		return attrSpec(key, "list(string)")
	case t.Kind() == reflect.Pointer:
		return fieldSpec(key, t.Elem())
	default:
		return attrSpec(key, t.Kind().String())
	}
}

func attrSpec(key, hclType string) *pb.Spec {
	return &pb.Spec{Kind: &pb.Spec_Attr_{Attr: &pb.Spec_Attr{Name: key, Type: hclType}}}
}

func blockOf(t reflect.Type) (Schema, bool) {
	if t.Kind() == reflect.Pointer || t.Kind() == reflect.Slice {
		t = t.Elem()
	}
	return Schema{config: t}, t.Kind() == reflect.Struct
}

// Config is a config block as Nomad sends it, in msgpack.
type Config []byte

// Decode fills the struct that the schema was made from. Absent keys keep the
// values that it holds.
func (c Config) Decode(into any) error {
	if len(c) == 0 {
		return nil
	}
	var tree any
	if err := msgpack.Unmarshal(c, &tree); err != nil {
		return fmt.Errorf("decoding the config: %w", err)
	}
	// Absent keys arrive as nil, which JSON skips and msgpack would store as zero.
	text, err := json.Marshal(tree)
	if err != nil {
		return fmt.Errorf("decoding the config: %w", err)
	}
	return json.Unmarshal(text, into)
}
