# 32 Mamba-2 and 32 MLP layers. The MLP's width is our choice: it keeps the size at 2.7B.
pattern: "M-M-M-M-M-M-M-M-M-M-M-M-M-M-M-M-M-M-M-M-M-M-M-M-M-M-M-M-M-M-M-M-"
vocab_size: 50288
d_model: 2560
mlp_width: 5120
