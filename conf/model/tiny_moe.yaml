# A sparse hybrid in Nemotron 3's style, at a size for a CPU.
pattern: "ME*EME"
vocab_size: 272
d_model: 64
d_state: 16
head_dim: 16
attn_head_dim: 8
attn_kv_heads: 4
rotary_fraction: 0.0
mlp: relu2
moe:
  experts: 8
  top_k: 2
  expert_width: 32
  shared_width: 64
