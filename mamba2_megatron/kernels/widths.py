"""How the columns between a Mamba-2 layer's two projections are laid out."""

from typing import NamedTuple


class MambaWidths(NamedTuple):
    heads: int
    head_dim: int
    groups: int
    d_state: int

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def convolved(self) -> dict[str, int]:
        """The parts of the convolution's input, in order."""
        return {"x": self.inner, "B": self.groups * self.d_state, "C": self.groups * self.d_state}

    @property
    def projected(self) -> dict[str, int]:
        """The parts of the input projection's output, in order."""
        return {"z": self.inner, **self.convolved, "dt": self.heads}

    @property
    def conv_dim(self) -> int:
        return sum(self.convolved.values())

    @property
    def projected_dim(self) -> int:
        return sum(self.projected.values())

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.heads, self.head_dim, self.d_state

    def on_each_of(self, ranks: int) -> "MambaWidths":
        """A tensor-parallel rank's share. A single group is replicated, not divided."""
        return self._replace(heads=self.heads // ranks, groups=max(self.groups // ranks, 1))
