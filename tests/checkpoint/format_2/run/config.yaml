model:
  pattern: M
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
  attn_heads: null
  attn_kv_heads: 4
  attn_conv: 0
  rotary_fraction: 0.5
  rotary_base: 10000.0
  mlp: swiglu
  mlp_width: 128
  ablation:
    sequential: false
    norm: true
    heads: multi_value
    feature_map: silu
    denominator: false
    horizon: 2048
  plugins: []
  options: {}
data:
  train:
  - 1
  - halves
  - 3
  - sums
  valid: []
  seq_len: 8
  reset_at_documents: false
  end_token: null
  max_builtin_epochs: 10.0
train:
  steps: 24
  stop_at: 16
  global_batch: 4
  micro_batch: 4
  precision: fp32
  recompute: none
  cuda_graphs: true
  seed: 1
  deterministic: false
  init_from: null
  valid_every: 500
  valid_samples: 256
optim:
  name: adamw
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
  backend: torch
  plugins: []
  options: {}
parallel:
  tp: 1
  cp: 1
  pp: 1
  sp: false
  interleave: 1
  shard_within: null
  keep_gathered: null
  engine: torch
  zero_stage: null
  offload_optimizer: false
run:
  dir: run
  log_every: 10
  allow_changes:
  - data.train
  - train.seed
  profile_steps: []
  peak_tflops: null
  lock: true
  wandb:
    project: null
    entity: null
    offline: false
checkpoint:
  every: 6
  every_minutes: 30.0
  keep: 2
  keep_every: null
guard:
  max_skips: 5
  spike_factor: 1.5
  rollback_steps: 3
  max_rollbacks: 3
  step_timeout: 600.0
  io_timeout: 1800.0
  join_timeout: 300.0
  check_kernels: true
