# The paper's optimizer and schedule. The peak rate, optim.lr, comes from the recipe.
betas: [0.9, 0.95]
eps: 1.0e-8
weight_decay: 0.1
clip: 1.0
warmup_share: 0.1
min_lr: 1.0e-5
