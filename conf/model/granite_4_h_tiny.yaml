# IBM's Granite 4.0 H Tiny.
pattern: "MEMEMEMEME*EMEMEMEMEMEMEMEMEME*EMEMEMEMEMEMEMEMEME*EMEMEMEMEMEMEMEMEME*EMEMEMEME"
vocab_size: 100352
d_model: 1536
embedding_multiplier: 12.0
residual_multiplier: 0.22
attention_multiplier: 0.0078125
logits_scaling: 6.0
attn_head_dim: 128
attn_heads: 12
attn_kv_heads: 4
rotary_fraction: 0.0
moe:
  experts: 64
  top_k: 6
  expert_width: 512
  shared_width: 1024
  router: softmax
