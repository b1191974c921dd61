# The paper's 58 Mamba-2 and 6 attention layers.
pattern: "MMMMMMMMM*MMMMMMMM*MMMMMMMM*MMMMMMMM*MMMMMMMM*MMMMMMMMMM*MMMMMMM"
vocab_size: 50288
d_model: 2560
attn_heads: 30
attn_head_dim: 128
attn_conv: 4
rotary_fraction: 0.5
