"""A rank's weights through one step, when no data or context parallelism shards them."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.parallel.param_group import ParamGroup, local, zero_gradients
from mamba2_megatron.parallel.param_spec import ParamSpec, Role
from mamba2_megatron.parallel.piece_norms import PieceNorms, summing_dtype
from mamba2_megatron.parallel.transfer import exchange


class Weights:
    """Keeps the working copies in step with the masters, and completes the masters' gradients.

    Args:
        model: on the meta device. Only the parameters named in `layers` and `others` get memory.
        layers: the stored parts of each layer that this rank runs, by its index.
        others: its parts outside the layers.
        tied: the name of a part that the first and the last pipeline rank both hold.
        untied_head: the name of a part that only the loss uses.
    """

    keep_gathered = True  # every layer has working copies of its own

    def __init__(
        self,
        model: nn.Module,
        layers: dict[int, list[ParamSpec]],
        others: list[ParamSpec],
        tied: str | None,
        mesh: Mesh,
        dtype: torch.dtype,
        device: torch.device,
        untied_head: str | None = None,
    ) -> None:
        self.mesh = mesh
        self.device = device
        self.tied = tied

        def matrices(parts: list[ParamSpec]) -> list[ParamGroup]:
            """Experts that ep divides are a group of their own, as fewer ranks shard them."""
            parts = [part for part in parts if part.dtype == "compute"]
            dense = [part for part in parts if mesh.ep is None or not part.per_expert]
            experts = [part for part in parts if part not in dense]
            groups = (dense, mesh.tp, mesh.fsdp), (experts, mesh.expert_pieces, mesh.expert_fsdp)
            return [ParamGroup(model, some, dtype, device, *on) for some, *on in groups if some]

        # The small weights stay in fp32: bf16 would move a dt_bias of -5 in steps of 0.03.
        every = [part for parts in (*layers.values(), others) for part in parts]
        small = [part for part in every if part.dtype == "fp32"]
        self.small = ParamGroup(model, small, torch.float32, device, mesh.tp, mesh.fsdp)
        self.layers = {index: matrices(parts) for index, parts in layers.items()}
        ends = {part.name: group for part in others for group in matrices([part])}
        self.untied_head = None if untied_head is None else ends.get(untied_head)
        self.whole_step = [self.small, *ends.values()]  # needed by every micro-batch, on any layout
        self.groups = [*self.whole_step, *chain.from_iterable(self.layers.values())]

        self._allocate_masters()
        self.parts = {part.name: part for group in self.groups for part in group.parts}
        masters = (master for group in self.groups for master in group.masters)
        self.masters: dict[str, nn.Parameter] = dict(zip(self.parts, masters, strict=True))
        self._names_by_counting = {
            counts: [name for name, part in self.parts.items() if self._counts(part) == counts]
            for counts in (True, False)
        }
        self.gradient_norms: list[PieceNorms] = []  # the terms of the last `gradient_norm`
        self._is_open = False  # the next step's opening has been done ahead

    def _allocate_masters(self) -> None:
        for group in self.groups:
            group.to_empty(device=self.device)

    def load(self, whole: Callable[[ParamSpec], Tensor]) -> None:
        """Set each master from its whole tensor. Only a few of those exist at a time."""

        def load_one(part: ParamSpec, target: Tensor) -> None:
            target.copy_(self._own_piece(part, whole(part)))

        self.discard_opening()
        targets = [local(master).detach() for master in self.masters.values()]
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            list(pool.map(load_one, self.parts.values(), targets))

    def draw(self, seed: int) -> None:
        """Set each master to its initial values."""
        self.load(lambda part: part.initial(seed))

    def set_state(self, name: str, whole: Tensor, skip: Tensor) -> None:
        """Give a `Role.STATE` tensor a new value, unless `skip`, a float on the device, is 1."""
        part = self.parts.get(name)
        if part is None or part.role != Role.STATE or whole.shape != part.shape:
            raise ValueError(f"{name} is no Role.STATE tensor of shape {tuple(whole.shape)}")
        self.discard_opening()
        master = local(self.masters[name]).detach()
        master.copy_(torch.where(skip.bool(), master, self._own_piece(part, whole)))

    @property
    def _tp_rank(self) -> int:
        return 0 if self.mesh.tp is None else self.mesh.tp.get_local_rank()

    def _own_piece(self, part: ParamSpec, whole: Tensor) -> Tensor:
        return self._own_rows(part, part.piece(whole, self._tp_rank, self.mesh.config.tp))

    def _own_rows(self, part: ParamSpec, piece: Tensor) -> Tensor:
        """This rank's shard of its tensor-parallel piece."""
        fsdp, ep = self.mesh.fsdp, self.mesh.ep
        if ep is not None and part.per_expert:
            fsdp, piece = self.mesh.expert_fsdp, piece.chunk(ep.size())[ep.get_local_rank()]
        shard, shards = (0, 1) if fsdp is None else (fsdp.get_local_rank("shard"), fsdp.size(-1))
        rows = -(-len(piece) // shards)
        return piece[shard * rows : (shard + 1) * rows]

    def matrix_sides(self) -> list[int]:
        """The numbers of rows and of columns in this rank's FP8 matrices, each once."""
        matrices = (matrix for group in self.groups for matrix in group.fp8_matrices)
        return sorted({size for matrix in matrices for size in matrix.shape})

    def open_ahead(self) -> None:
        """After an update, launch the next step's opening, while the GPU is still busy.

        This step's gradients are gone. Whoever then changes a master in place must call
        `discard_opening`, on every rank.
        """
        self._open(backward=True)
        self._is_open = True

    def discard_opening(self) -> None:
        """Have the next step read the masters again."""
        self._is_open = False

    def begin(self, micro_batches: int) -> None:
        """Start a step with that many backward passes: none, for validation."""
        if not self._is_open:
            self._open(backward=micro_batches > 0)
        self._is_open = False

    def _open(self, backward: bool) -> None:
        for group in self.groups:
            group.refresh()
        if backward:
            zero_gradients(self.groups)

    def end(self, backward: bool) -> None:
        """Finish the step. After a backward pass, every master has its complete gradient."""
        if backward:
            for group in self.groups:
                for master, gradient in zip(group.masters, group.gradients, strict=True):
                    master.grad = gradient
            self._sum_shared_gradients()

    def _gradient(self, name: str) -> Tensor:
        gradient = self.masters[name].grad
        assert gradient is not None
        return local(gradient)

    def _sum_shared_gradients(self) -> None:
        """For weights that several ranks hold and use differently: one transfer on each axis."""
        tp, pp = self.mesh.tp, self.mesh.pp
        partial = [self._gradient(name) for name, p in self.parts.items() if p.partial_gradient]
        if tp is not None and partial:
            flat = torch.cat([gradient.flatten() for gradient in partial])
            dist.all_reduce(flat, group=tp.get_group())
            for gradient, total in zip(
                partial, flat.split([g.numel() for g in partial]), strict=True
            ):
                gradient.copy_(total.view_as(gradient))
        if pp is not None and self.tied in self.masters:
            ours, other_end = self._gradient(self.tied), pp.size() - 1 - self.mesh.pp_rank
            theirs = torch.zeros_like(ours)
            if ours.numel():
                exchange(pp.get_group(), send=(ours, other_end), receive=(theirs, other_end))
            ours += theirs

    @torch.no_grad()
    def gradient_norm(self) -> Tensor:
        """The norm of the whole model's gradient, with the same bits on every rank."""
        wide = summing_dtype(self.device)
        squares = torch.zeros((), device=self.device)
        self.gradient_norms = []
        for counts, names in self._names_by_counting.items():
            if held := {name: piece for name in names if (piece := self._gradient(name)).numel()}:
                # A copy adds nothing, unless it is not finite: then every rank must know.
                norms = torch.stack(torch._foreach_norm([*held.values()], 2, dtype=wide))
                self.gradient_norms.append(PieceNorms([*held], norms, counts))
                squares += norms.square().sum() * counts
        if self.mesh.world_size > 1:
            dist.all_reduce(squares)
        return squares.sqrt()

    def counted_pieces(self) -> list[tuple[str, Tensor]]:
        """Of the masters. Over all the ranks, each value comes once."""
        return [(n, local(self.masters[n]).detach()) for n in self._names_by_counting[True]]

    def _counts(self, part: ParamSpec) -> bool:
        """Of the ranks that hold equal copies of this piece, only the first counts it."""
        tp, fsdp = self.mesh.tp, self.mesh.fsdp
        return not (
            (part.split is None and tp is not None and tp.get_local_rank() > 0)
            or (part.name == self.tied and self.mesh.pp_rank > 0)
            or (fsdp is not None and fsdp.ndim == 2 and fsdp.get_local_rank("replicate") > 0)
        )
