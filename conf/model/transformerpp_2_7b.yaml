# The paper's Transformer++ baseline.
pattern: "*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-"
vocab_size: 50288
d_model: 2560
attn_head_dim: 80
rotary_fraction: 0.5
mlp_width: 6912
