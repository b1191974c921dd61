# Later entries win, and the command line wins over all. `m2m train --show` prints the result.
defaults:
  - schema # every setting with its type and default: mamba2_megatron/config/
  - model: tiny
  - data: default
  - optim: adamw
  - parallel: default
  - recipe: null # length, batch, steps and rate; chosen by model.d_model unless named
  - experiment: null
  - _self_
