"""The command that starts a run on a chosen layout."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict

from mamba2_megatron.config.schema import Config
from mamba2_megatron.estimation.estimate import Estimate


def launch_command(arguments: Sequence[str], given: Config, estimate: Estimate) -> str:
    """`arguments` are the user's own for `m2m train`, which led to `given`."""
    work = estimate.work
    return command_for(arguments, given, work.gpus, work.cluster.gpus_per_node, work.config)


def command_for(
    arguments: Sequence[str], given: Config, gpus: int, gpus_per_node: int, config: Config
) -> str:
    """With the layout, the micro-batch and the recomputation of `config`."""
    before, after = _layout_settings(given), _layout_settings(config)
    kept = [argument for argument in arguments if _key(argument) not in after]
    # A setting of the user's is stated again, or its group's or experiment's value would return.
    stated = {*map(_key, arguments)}
    chosen = [f"{key}={v}" for key, v in after.items() if key in stated or v != before[key]]
    return shlex.join([*_launcher(gpus, gpus_per_node), *kept, *chosen])


def _launcher(gpus: int, per_node: int) -> list[str]:
    if gpus == 1:
        return ["m2m", "train"]
    if gpus <= per_node:
        return ["m2m", "train", f"--ranks={gpus}"]
    sizes = [f"--nodes={gpus // per_node}"]
    sizes += [f"--ntasks-per-node={per_node}", f"--gpus-per-node={per_node}"]
    return ["sbatch", *sizes, "slurm/train.sbatch"]


def _layout_settings(config: Config) -> dict[str, str]:
    values = {f"parallel.{name}": value for name, value in asdict(config.parallel).items()}
    values["train.micro_batch"] = config.train.micro_batch
    values["train.recompute"] = config.train.recompute
    return {key: "null" if value is None else str(value).lower() for key, value in values.items()}


def _key(argument: str) -> str:
    return argument.lstrip("+").partition("=")[0]
