# The paper's Mamba-2 model of 48 layers.
pattern: "MMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMM"
vocab_size: 50288
d_model: 1024
