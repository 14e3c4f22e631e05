package e2e

import (
	"encoding/binary"
	"fmt"
)

// gguf builds a model file in llama.cpp's format, version 3, with 32-bit floats.
type gguf struct {
	keys, tensors             uint64
	metadata, directory, data []byte
}

// ggufValue returns a value's type number and its bytes.
func ggufValue(value any) (kind uint32, encoded []byte) {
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
		kind, one = ggufValue(item)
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

func (g *gguf) set(key string, value any) {
	_, name := ggufValue(key)
	kind, encoded := ggufValue(value)
	g.keys, g.metadata = g.keys+1, littleEndian(g.metadata, name, kind, encoded)
}

// tensor adds rows of one width, which must be a multiple of 8 to keep the data aligned.
func (g *gguf) tensor(key string, rows, width int, at func(row, column int) bool) {
	_, name := ggufValue(key + ".weight")
	g.tensors++
	g.directory = littleEndian(g.directory, name, uint32(2), uint64(width), uint64(rows), uint32(0), uint64(len(g.data)))
	values := make([]float32, rows*width)
	for i := range values {
		if at(i/width, i%width) {
			values[i] = 1
		}
	}
	g.data = littleEndian(g.data, values)
}

func (g *gguf) bytes() []byte {
	head := littleEndian([]byte("GGUF"), uint32(3), g.tensors, g.keys, g.metadata, g.directory)
	return littleEndian(head, make([]byte, -len(head)&31), g.data)
}

// recitingModel is a Llama that answers any prompt with these words. Its one layer does nothing, each word
// has a dimension of its own, and the output matrix leads from each dimension to the next word.
func recitingModel(words ...string) []byte {
	const width, endToken, normal, unknown, control, oneByte = 64, 2, int32(1), int32(2), int32(3), int32(6)
	tokens, kinds := []any{"<unk>", "<s>", "</s>"}, []any{unknown, control, control}
	for b := range 256 {
		tokens, kinds = append(tokens, fmt.Sprintf("<0x%02X>", b)), append(kinds, oneByte)
	}
	firstWord := len(tokens)
	for _, word := range words {
		tokens, kinds = append(tokens, "▁"+word), append(kinds, normal)
	}

	var g gguf
	g.set("general.architecture", "llama")
	g.set("llama.context_length", uint32(8192))
	g.set("llama.embedding_length", uint32(width))
	g.set("llama.feed_forward_length", uint32(width))
	g.set("llama.block_count", uint32(1))
	g.set("llama.attention.head_count", uint32(1))
	g.set("llama.attention.layer_norm_rms_epsilon", float32(1e-5))
	g.set("tokenizer.ggml.model", "llama")
	g.set("tokenizer.ggml.tokens", tokens)
	g.set("tokenizer.ggml.token_type", kinds)

	g.tensor("token_embd", len(tokens), width, func(token, d int) bool { return d == max(0, token-firstWord+1) })
	g.tensor("output", len(tokens), width, func(token, d int) bool { return token == firstWord+d || token == endToken && d == len(words) })
	for _, norm := range []string{"output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"} {
		g.tensor(norm, 1, width, func(int, int) bool { return true })
	}
	for _, matrix := range []string{"attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"} {
		g.tensor("blk.0."+matrix, width, width, func(int, int) bool { return false })
	}
	return g.bytes()
}
