// Package gguf builds model files for llama.cpp and Ollama, so that tests download none.
package gguf

import "encoding/binary"

// file is a model in the format's version 3, with 32-bit floats.
type file struct {
	keys, tensors             uint64
	metadata, directory, data []byte
}

// encode returns a value's type number and its bytes.
func encode(value any) (kind uint32, encoded []byte) {
	switch v := value.(type) {
	case uint32:
		return 4, littleEndian(v)
	case float32:
		return 6, littleEndian(v)
	case int32:
		return 5, littleEndian(v)
	case string:
		return 8, littleEndian(uint64(len(v)), []byte(v))
	}
	for _, item := range value.([]any) {
		var one []byte
		kind, one = encode(item)
		encoded = append(encoded, one...)
	}
	return 9, littleEndian(kind, uint64(len(value.([]any))), encoded)
}

func littleEndian(values ...any) (all []byte) {
	for _, value := range values {
		all, _ = binary.Append(all, binary.LittleEndian, value) // each has a fixed size
	}
	return all
}

func (f *file) set(key string, value any) {
	_, name := encode(key)
	kind, encoded := encode(value)
	f.keys, f.metadata = f.keys+1, littleEndian(f.metadata, name, kind, encoded)
}

// tensor adds rows of one width, which must be a multiple of 8 to keep the data aligned. A value is 1 where at is true, and else 0.
func (f *file) tensor(key string, rows, width int, at func(row, column int) bool) {
	_, name := encode(key + ".weight")
	f.tensors++
	f.directory = littleEndian(f.directory, name, uint32(2), uint64(width), uint64(rows), uint32(0), uint64(len(f.data)))
	values := make([]float32, rows*width)
	for i := range values {
		if at(i/width, i%width) {
			values[i] = 1
		}
	}
	f.data = append(f.data, littleEndian(values)...)
}

func (f *file) bytes() []byte {
	head := littleEndian([]byte("GGUF"), uint32(3), f.tensors, f.keys, f.metadata, f.directory)
	return littleEndian(head, make([]byte, -len(head)&31), f.data)
}
