"""From checked settings to a running loop: claim the folder, build the parts, load the state."""

import logging
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from mamba2_megatron.config.phases import timeline
from mamba2_megatron.config.schema import Config
from mamba2_megatron.config.unused import log_moot_settings
from mamba2_megatron.errors import TransientError, UserError
from mamba2_megatron.optim.selfcheck import check_optimizer
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.runtime.device import has_fp8
from mamba2_megatron.runtime.distributed import DistributedRuntime
from mamba2_megatron.runtime.launch import Exit, Launch, StopRequest
from mamba2_megatron.runtime.threads import using_share_of_cores
from mamba2_megatron.training.batches import Batches
from mamba2_megatron.training.data_order import require_same_data
from mamba2_megatron.training.determinism import deterministic_algorithms, wants_determinism
from mamba2_megatron.training.engine import Engine, TorchEngine
from mamba2_megatron.training.failures import explained
from mamba2_megatron.training.initial import OpenInitialWeights
from mamba2_megatron.training.libraries import import_deepspeed
from mamba2_megatron.training.phase_data import PhaseData
from mamba2_megatron.training.phase_engines import PhaseEngines
from mamba2_megatron.training.report import Report
from mamba2_megatron.training.run_folder import claim, require_same_run, write_config
from mamba2_megatron.training.starting_point import check_start, open_start, position_of
from mamba2_megatron.training.state import TrainState
from mamba2_megatron.training.step import DTYPES
from mamba2_megatron.training.trainer import Trainer
from mamba2_megatron.versions import warn_of_untested_torch

logger = logging.getLogger(__name__)


def train(
    config: Config, launch: Launch, stop: StopRequest, open_initial: OpenInitialWeights | None
) -> Exit:
    """Train or resume. `config` has passed `check_launch`."""
    with (
        ExitStack() as held,
        DistributedRuntime(launch, config.guard) as runtime,
        explained(config, runtime),
    ):
        warn_of_untested_torch(torch.__version__, runtime.device.type)  # only rank 0 logs warnings
        with runtime.same_on_every_node():
            _require_libraries(config, runtime.device)
        if config.parallel.offload_optimizer and runtime.device.type == "cuda":
            held.enter_context(using_share_of_cores())
        run_id = held.enter_context(claim(config)) if runtime.rank == 0 else ""
        try:
            status = _train(config, runtime, run_id, stop, open_initial)
        except (OSError, UserError):
            if runtime.rank == 0:  # a folder that has gone explains any other trouble
                require_same_run(Path(config.run.dir), run_id)
            raise
        # Launchers kill the ranks that outlive the first to exit, and rank 0 has more to finish.
        runtime.expect_io()
        runtime.gather("finished", None)
        return status


def _train(
    config: Config,
    runtime: DistributedRuntime,
    run_id: str,
    stop: StopRequest,
    open_initial: OpenInitialWeights | None,
) -> Exit:
    run_dir = Path(config.run.dir)
    runtime.watch(run_dir)
    with runtime.same_on_every_node():
        config = _for_device(config, runtime.device).sharded_for(runtime.size)
    checkpoint, is_parent = open_start(config, runtime)
    saved = checkpoint.manifest if checkpoint else None
    start = position_of(saved)
    with runtime.same_on_every_node():
        data = PhaseData(config, start)
        _check_kernels(config, runtime.device)
    require_same_data(data.identities(), runtime)
    if saved:
        check_start(config, data, saved, is_parent)
    mesh = Mesh(config.parallel, runtime.device.type)
    runtime.set_group_timeouts()
    engines = PhaseEngines(
        config, runtime, saved, partial(_build_engine, runtime=runtime, mesh=mesh)
    )
    engines.try_later_phases(start, data)
    state = TrainState(start, runtime, data, engines)

    if checkpoint is None:
        state.begin(open_initial(runtime) if open_initial else None)
    elif is_parent:
        state.branch(checkpoint)
    else:
        state.resume(checkpoint)
    del checkpoint  # which would keep a parent's retention from removing it
    if start.step >= config.last_step:
        logger.info("Nothing to do: %s is at step %d.", run_dir, start.step)
        return Exit.DONE
    if runtime.rank == 0:
        write_config(run_dir, config if config.train.phases else state.config, state.parents)

    log_moot_settings(state.config, runtime.size)
    with Report(state.config, runtime, run_id) as report:
        report.introduce(state.epochs(), timeline(config, start))
        report.start_from(start.step, is_branch=is_parent)
        while (status := _train_phase(state, runtime, mesh, report, stop)) is None:
            state.enter_next_phase()
            report.enter(state.phase, state.position)
        return status


def _train_phase(
    state: TrainState, runtime: DistributedRuntime, mesh: Mesh, report: Report, stop: StopRequest
) -> Exit | None:
    config = state.config
    batches = Batches(state.data, config.train.global_batch, mesh)
    trainer = Trainer(config, runtime, state.data, batches, state.engine, state, report)
    deterministic = wants_determinism(config, runtime.device.type)
    with explained(config, runtime), deterministic_algorithms(deterministic):
        try:
            return trainer.run(stop)
        except (UserError, TransientError):
            runtime.expect_io()
            state.finish_saving()  # the ranks are sound, so a save under way can end well
            raise


def _require_libraries(config: Config, device: torch.device) -> None:
    if config.parallel.engine == "deepspeed":
        import_deepspeed(device)
    check_optimizer(config, device)


def _for_device(config: Config, device: torch.device) -> Config:
    if device.type == "cuda":
        for kind in config.model.kinds.values():
            kind.check_for_gpu()
    if config.train.precision == "fp8":
        _require_fp8(device)
    return config.for_device(device.type)


def _require_fp8(device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    if not has_fp8(device):
        raise UserError(
            "train.precision=fp8 needs a GPU of compute capability 8.9 or later, such as an H100, "
            f"and this is {torch.cuda.get_device_name(device) if on_gpu else 'a CPU'}. Use bf16."
        )


def _check_kernels(config: Config, device: torch.device) -> None:
    if device.type == "cuda" and config.guard.check_kernels:
        dtype = DTYPES[config.train.precision]
        for kind in config.model.kinds.values():
            kind.self_check(config.parallel.tp, dtype, device, config.data.reset_at_documents)


def _build_engine(config: Config, runtime: DistributedRuntime, mesh: Mesh) -> Engine:
    if config.parallel.engine == "deepspeed":
        from mamba2_megatron.training.zero.engine import ZeroEngine

        runtime.require_process_group()
        return ZeroEngine(config, runtime.device)
    engine = TorchEngine(config, mesh, runtime.device)
    if config.train.precision == "fp8" and config.guard.check_kernels:
        from mamba2_megatron.kernels.selfcheck import check_fp8

        with runtime.same_on_every_node():
            check_fp8(engine.model.weights.matrix_sides(), runtime.device)
    return engine
