# 28 Mamba-2, 4 attention and 32 MLP layers. The attention's places and the widths are our choices.
pattern: "M-M-M-M-M-M-*-M-M-M-M-M-*-M-M-M-M-M-M-*-M-M-M-M-M-*-M-M-M-M-M-M-"
vocab_size: 50288
d_model: 2560
attn_head_dim: 80
rotary_fraction: 0.5
mlp_width: 5120
