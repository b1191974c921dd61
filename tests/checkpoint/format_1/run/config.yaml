model:
  pattern: M*-
  vocab_size: 258
  d_model: 8
  tie_embeddings: true
  norm_eps: 1.0e-05
  d_state: 4
  head_dim: 8
  n_groups: 1
  expand: 2
  d_conv: 4
  attn_head_dim: 8
  attn_heads: 2
  attn_kv_heads: 2
  attn_conv: 4
  rotary_fraction: 0.5
  rotary_base: 10000.0
  mlp: swiglu
  mlp_width: 8
data:
  train:
  - times
  valid: []
  seq_len: 16
  reset_at_documents: false
  end_token: null
train:
  steps: 6
  stop_at: 3
  global_batch: 2
  micro_batch: 2
  precision: fp32
  recompute: none
  seed: 0
  deterministic: false
  init_from: null
  valid_every: 500
  valid_samples: 256
optim:
  lr: 0.05
  min_lr: 1.0e-05
  warmup_share: 0.1
  warmup_steps: null
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  clip: 1.0
parallel:
  tp: 2
  cp: 1
  pp: 1
  sp: false
  interleave: 1
  shard_within: null
  keep_gathered: null
run:
  dir: run
  log_every: 10
  allow_changes: []
  profile_steps: []
  peak_tflops: null
  lock: true
  wandb:
    project: null
    entity: null
    offline: false
checkpoint:
  every: 1000
  every_minutes: 30.0
  keep: 3
  keep_every: null
guard:
  max_skips: 5
  spike_factor: null
  rollback_steps: 20
  max_rollbacks: 3
  step_timeout: 600.0
  io_timeout: 1800.0
  join_timeout: 300.0
  check_kernels: true
