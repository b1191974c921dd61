# The paper's Mamba-2 model of 24 layers.
pattern: "MMMMMMMMMMMMMMMMMMMMMMMM"
vocab_size: 50288
d_model: 768
