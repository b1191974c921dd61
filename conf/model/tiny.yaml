# Trains on a CPU in a minute. The vocabulary fits the byte tokenizer.
pattern: "MMMM"
vocab_size: 272
d_model: 64
d_state: 16
head_dim: 16
attn_head_dim: 8
attn_kv_heads: 4
mlp_width: 128
