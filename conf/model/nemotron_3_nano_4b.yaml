# NVIDIA's Nemotron 3 Nano 4B.
pattern: "M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-"
vocab_size: 131072
d_model: 3136
tie_embeddings: false
mamba_heads: 96
head_dim: 80
n_groups: 8
attn_head_dim: 128
attn_heads: 40
attn_kv_heads: 8
rotary_fraction: 0.0
mlp: relu2
mlp_width: 12544
