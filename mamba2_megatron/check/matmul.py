"""Each device's matrix products: whether they are right, and how fast."""

import time
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mamba2_megatron.check.blame import ATTEMPTS, below, usual_rate
from mamba2_megatron.check.session import Session
from mamba2_megatron.check.timing import best_seconds, seconds_per_call
from mamba2_megatron.config.cards import peak_tflops_of


class Setup(NamedTuple):
    side: int
    dtype: torch.dtype
    warm_up_seconds: float  # a GPU is fastest in the moments before its power limit takes hold
    slow_share: float  # of the usual rate. Two CPU ranks may share a core, and sound GPUs differ


SETUPS = {
    "cuda": Setup(8192, torch.bfloat16, warm_up_seconds=3, slow_share=0.8),
    "cpu": Setup(256, torch.float32, warm_up_seconds=0.05, slow_share=0.25),
}
SLOW_SHARE_OF_PEAK = 0.25  # of the data sheet's rate, for when all the GPUs are slow alike
VERIFIED_PRODUCTS = 4


def check_matmul(session: Session) -> None:
    setup = SETUPS[session.device.type]
    generator = torch.Generator(session.device).manual_seed(0)
    _check_rate(session, setup, generator)
    session.begin("the matmul results")  # while the device is still hot
    wrong = sum(_wrong_rows(setup, generator) for _ in range(VERIFIED_PRODUCTS))
    fault = f"{wrong} rows of {VERIFIED_PRODUCTS} products are wrong" if wrong else None
    session.conclude("matmul: results", fault, "exact, on whole numbers")


def _check_rate(session: Session, setup: Setup, generator: torch.Generator) -> None:
    tflops = 0.0
    suspects = list(range(session.size))
    for _ in range(ATTEMPTS):
        session.begin("the matmul rate")
        if session.rank in suspects:
            tflops = max(tflops, _measure(setup, generator))
        suspects = session.decide(tflops, lambda rates: list(_slow(session, setup, rates)))
        if not suspects:
            break
    session.decide(tflops, partial(_record, session, setup))


def _measure(setup: Setup, generator: torch.Generator) -> float:
    device = generator.device
    shape = (3, setup.side, setup.side)
    a, b, out = torch.randn(shape, generator=generator, device=device, dtype=setup.dtype)
    multiply = partial(torch.mm, a, b, out=out)
    warm_until = time.perf_counter() + setup.warm_up_seconds
    while time.perf_counter() < warm_until:
        seconds_per_call(multiply, device, calls=10)
    return 2 * setup.side**3 / best_seconds(multiply, device) / 1e12


def _peak(session: Session, rank: int) -> float | None:
    return peak_tflops_of(session.report.ranks[rank]["device"])


def _slow(session: Session, setup: Setup, rates: list[float]) -> dict[int, str]:
    usual = usual_rate(rates)
    found = {
        rank: f"slow: {rates[rank]:.3g} TFLOP/s, where {usual:.3g} is usual"
        for rank in below(dict(enumerate(rates)), setup.slow_share * usual)
    }
    for rank, rate in enumerate(rates):
        if (peak := _peak(session, rank)) and rate < SLOW_SHARE_OF_PEAK * peak:
            found.setdefault(rank, f"slow: {rate:.3g} TFLOP/s, where its data sheet has {peak}")
    return found


def _record(session: Session, setup: Setup, rates: list[float]) -> None:
    for facts, rate in zip(session.report.ranks, rates, strict=True):
        facts["matmul_tflops"] = rate
    session.report.measured.matmul_tflops = min(rates)
    if len(rates) == 1 and not _peak(session, 0):
        session.skip("matmul: speed", f"{rates[0]:.3g} TFLOP/s, with nothing to compare it with")
        return
    faults = session.names.rank_faults(_slow(session, setup, rates))
    session.record("matmul: speed", f"{min(rates):.3g} to {max(rates):.3g} TFLOP/s", faults)


def _wrong_rows(setup: Setup, generator: torch.Generator) -> int:
    """Freivalds' test, which needs no second product: (a b) v must equal a (b v)."""

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, device=generator.device)

    def sparse_signs() -> Tensor:
        """Three quarters are zero. So sums stay far below 256, up to which bf16 is exact."""
        draw = integers(0, 8, setup.side, setup.side)
        return (draw == 0).to(setup.dtype) - (draw == 1).to(setup.dtype)

    a, b = sparse_signs(), sparse_signs()
    v = integers(1, 2**20, setup.side).double()
    found = torch.mm(a, b).double() @ v
    return int((found != a.double() @ (b.double() @ v)).sum())
