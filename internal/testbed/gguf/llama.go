package gguf

import "fmt"

// Context is the number of tokens for which a model is made.
const Context = 8192

// A Llama answers any prompt with its Words. Its layers do nothing, each word has
// a dimension of its own, and the output matrix leads from each dimension to the next word.
type Llama struct {
	Words  []string
	Layers int
	// Heads sets the size of the cache: at the full Context, each head takes 2 MiB in each layer.
	Heads int
}

// Bytes is the model's file.
func (m Llama) Bytes() []byte {
	const width, endToken, normal, unknown, control, oneByte = 64, 2, int32(1), int32(2), int32(3), int32(6)
	tokens, kinds := []any{"<unk>", "<s>", "</s>"}, []any{unknown, control, control}
	for b := range 256 {
		tokens, kinds = append(tokens, fmt.Sprintf("<0x%02X>", b)), append(kinds, oneByte)
	}
	firstWord := len(tokens)
	for _, word := range m.Words {
		tokens, kinds = append(tokens, "▁"+word), append(kinds, normal)
	}

	var f file
	f.set("general.architecture", "llama")
	f.set("llama.context_length", uint32(Context))
	f.set("llama.embedding_length", uint32(width))
	f.set("llama.feed_forward_length", uint32(width))
	f.set("llama.block_count", uint32(m.Layers))
	f.set("llama.attention.head_count", uint32(m.Heads))
	f.set("llama.attention.head_count_kv", uint32(m.Heads))
	f.set("llama.attention.key_length", uint32(width))
	f.set("llama.attention.value_length", uint32(width))
	f.set("llama.attention.layer_norm_rms_epsilon", float32(1e-5))
	f.set("tokenizer.ggml.model", "llama")
	f.set("tokenizer.ggml.tokens", tokens)
	f.set("tokenizer.ggml.token_type", kinds)

	ones, zeros := func(int, int) bool { return true }, func(int, int) bool { return false }
	f.tensor("token_embd", len(tokens), width, func(token, d int) bool { return d == max(0, token-firstWord+1) })
	f.tensor("output", len(tokens), width, func(token, d int) bool { return token == firstWord+d || token == endToken && d == len(m.Words) })
	f.tensor("output_norm", 1, width, ones)
	for layer := range m.Layers {
		block := fmt.Sprintf("blk.%d.", layer)
		for _, norm := range []string{"attn_norm", "ffn_norm"} {
			f.tensor(block+norm, 1, width, ones)
		}
		for _, matrix := range []string{"attn_q", "attn_k", "attn_v"} {
			f.tensor(block+matrix, m.Heads*width, width, zeros)
		}
		f.tensor(block+"attn_output", width, m.Heads*width, zeros)
		for _, matrix := range []string{"ffn_gate", "ffn_up", "ffn_down"} {
			f.tensor(block+matrix, width, width, zeros)
		}
	}
	return f.bytes()
}
