"""A save and a resume on the user's file system, by every rank."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from mamba2_megatron.check.grouping import teams
from mamba2_megatron.check.session import Session
from mamba2_megatron.check.team import Team
from mamba2_megatron.check.trial import (
    Values,
    copied,
    first_difference,
    initial_weight,
    on_layout,
    own_batch,
)
from mamba2_megatron.checkpoint.folder import CheckpointFolder
from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.checkpoint.reader import first_good
from mamba2_megatron.checkpoint.writer import CheckpointWriter
from mamba2_megatron.config.parallel import ParallelConfig
from mamba2_megatron.config.schema import Config
from mamba2_megatron.errors import TransientError, UserError
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.training.engine import TorchEngine

NAME = "save and resume"
LOOKING_WAITS = (0, 0.2, 1, 3)  # seconds, for a network file system to show a new folder


def require_writable(folder: Path) -> None:
    """For the start of a check, since the save comes last."""
    _make_scratch(folder).rmdir()


def check_resume(session: Session, config: Config, folder: Path) -> None:
    """There must be no process group. `config` is for one process."""
    with _scratch(session, folder) as scratch:
        session.begin(f"looking for {scratch}")
        fault = None
        if not _can_see(scratch):
            fault = f"it cannot see the folder that rank 0 made in {folder}. Name a shared --dir"
        if not session.decide(bool(fault), any):
            for number, members in enumerate(teams(session.size, min(session.size, 2))):
                session.begin(f"the {NAME}")
                with session.in_teams(members) as team:
                    if team:
                        run_dir = scratch / f"{number}-{team.members[0]}"
                        found = _save_and_resume(session, team, config, run_dir)
                        fault = fault or found
                session.meet()
        session.conclude(NAME, fault, f"the same bits as with no break, in {folder}")


def _make_scratch(folder: Path) -> Path:
    try:
        return Path(tempfile.mkdtemp(prefix="m2m-check-", dir=folder))
    except OSError as error:
        raise UserError(
            f"Cannot write in {folder}: {error.strerror}. With --dir, name a folder on the file "
            "system that will hold run.dir."
        ) from None


@contextmanager
def _scratch(session: Session, folder: Path) -> Iterator[Path]:
    """A new folder, which is all that is ever removed."""
    scratch = folder / session.decide(None, lambda _: _make_scratch(folder).name)
    try:
        yield scratch
    finally:
        if session.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)
            if scratch.exists():
                session.say(f"Could not remove {scratch}. Nothing in it is needed.")


def _can_see(path: Path) -> bool:
    for seconds in LOOKING_WAITS:
        time.sleep(seconds)
        with suppress(OSError):
            if path in path.parent.iterdir():  # listing refreshes NFS's cache
                return True
    return False


def _save_and_resume(session: Session, team: Team, config: Config, run_dir: Path) -> str | None:
    config = on_layout(config, ParallelConfig(), team.size)
    mesh = Mesh(config.parallel, session.device.type)
    folder = CheckpointFolder(run_dir)

    def state_after(engine: TorchEngine, step: int) -> Values:
        engine.step(own_batch(config, mesh, step), config.optim.lr)
        groups = engine.tensors().values()
        return copied({name: piece for group in groups for name, piece in group})

    unbroken = TorchEngine(config, mesh, session.device)
    unbroken.load(partial(initial_weight, config.model))
    state_after(unbroken, step=1)
    try:  # these raise on every rank of the team, or on none
        writer = CheckpointWriter(folder, config.checkpoint, team, unbroken.tensors(), extras={})
        writer.save(Manifest(1, asdict(config), data={}, state={}), unbroken.tensors())
        writer.wait()
        checkpoint = first_good([folder.of_step(1)], team)
    except (UserError, TransientError) as error:
        return str(error).splitlines()[0]
    expected = state_after(unbroken, step=2)

    resumed = TorchEngine(config, mesh, session.device)
    resumed.restore(checkpoint, updates=1)
    name = first_difference(state_after(resumed, step=2), expected)
    return name and f"a step after the resume, {name} differs from the unbroken run's"
