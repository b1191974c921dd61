# After the 8B example in Megatron-LM. The vocabulary and the MLP are our choices.
pattern: "M-M-M--M-M*-M-M-M-M--M*-M-M-M-M-M*--M-M-M-M-M*-M--M-M-M-"
vocab_size: 50288
d_model: 4096
tie_embeddings: false
n_groups: 8
attn_head_dim: 128
attn_kv_heads: 8
rotary_fraction: 0.0
mlp: relu2
mlp_width: 16384
