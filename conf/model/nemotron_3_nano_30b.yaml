# NVIDIA's Nemotron 3 Nano 30B-A3B.
pattern: "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
vocab_size: 131072
d_model: 2688
tie_embeddings: false
mamba_heads: 64
n_groups: 8
attn_head_dim: 128
attn_heads: 32
attn_kv_heads: 2
rotary_fraction: 0.0
mlp: relu2
moe:
  experts: 128
  top_k: 6
  expert_width: 1856
  shared_width: 3712
  router: sigmoid
  routed_scale: 2.5
