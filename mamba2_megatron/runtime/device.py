"""The device that a rank trains on."""

import os
import warnings

import torch

# How launchers say in CUDA_VISIBLE_DEVICES that a job has no GPU.
NO_DEVICES = ("", "-1", "NoDevFiles")
SLURM_GRANTS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")

CUDA_ADVICE = (
    "Install a CUDA build of torch that suits the driver (see nvidia-smi). To train on CPUs, set "
    "CUDA_VISIBLE_DEVICES to an empty value."
)


def choose_device(local_rank: int) -> torch.device:
    with warnings.catch_warnings(action="ignore"):  # `cuda_failure` reports what torch warns of
        if not torch.cuda.is_available():
            return torch.device("cpu")
    # Slurm may show each task its own GPU alone.
    return torch.device("cuda", local_rank % torch.cuda.device_count())


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def cuda_failure(device: torch.device) -> str | None:
    """Start CUDA if this process was given GPUs, and say why if it cannot.

    torch alone would fall back on the CPU, and the job would hold its GPUs idle for days.
    """
    grant = _gpu_grant()
    if device.type == "cpu" and grant is None:
        return None
    try:
        torch.cuda.init()
        if device.type == "cpu":
            raise RuntimeError("it finds no GPU")
        torch.cuda.set_device(device)
    except (RuntimeError, AssertionError) as error:  # the latter from a build without CUDA
        given = f"{grant} grants GPUs, but " if grant else ""
        reason = " ".join(str(error).split()).rstrip(".")
        return f"{given}torch {torch.__version__} cannot start CUDA: {reason}"
    return None


def _gpu_grant() -> str | None:
    """The variable that gives this process GPUs, with its value."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return None if visible.strip() in NO_DEVICES else f"CUDA_VISIBLE_DEVICES={visible}"
    return next((f"{name}={os.environ[name]}" for name in SLURM_GRANTS if os.getenv(name)), None)
