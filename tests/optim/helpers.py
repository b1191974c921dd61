from mamba2_megatron.config.training import OptimConfig
from mamba2_megatron.parallel.param_spec import ParamSpec, Role


def optim(**changes):
    paper = {"lr": 1e-2, "min_lr": 1e-5, "warmup_share": 0.1, "betas": [0.9, 0.95], "eps": 1e-8}
    return OptimConfig(**paper | {"weight_decay": 0.1, "clip": 1.0} | changes)


def spec(name, shape, role=Role.LINEAR):
    return ParamSpec(name, shape, lambda values, _: values, role=role, dtype="fp32")
