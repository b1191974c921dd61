"""CUDA graphs, imitated on a CPU, so that the order of recording and replaying can be tested.

As on a GPU, a capture changes no tensor and gives no values, the host may not read one, and a
replay reads and writes the very tensors that the capture saw, with no Python in between.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class CpuGraphs(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.captured = None
        self.recordings = 0

    @contextmanager
    def recording(self):
        self.recordings += 1
        with self:
            yield

    def begin(self):
        assert self.captured is None
        self.captured = []

    def end(self):
        captured, self.captured = self.captured, None

        @torch.no_grad()
        def replay():
            for op, args, kwargs, outputs in captured:
                for output, value in zip(outputs, tensors(op(*args, **kwargs)), strict=False):
                    output.copy_(value)

        return replay

    def borrow(self, t):
        return address_of(t)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, op._schema
        if self.captured is None or op.is_view or op is torch.ops.aten._unsafe_view.default:
            return op(*args, **kwargs)
        assert op.namespace != "c10d", "a collective was captured"
        assert op is not torch.ops.aten._local_scalar_dense.default, "the host read a value"
        if torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        fixed = tree_map_only(torch.Tensor, address_of, (args, kwargs))
        if schema.is_mutable:
            self.captured.append((op, *fixed, []))
            return kwargs.get("out", args[0]) if schema.returns else None
        result = op(*args, **kwargs)
        self.captured.append((op, *fixed, [*map(address_of, tensors(result))]))
        for output in tensors(result):
            output.fill_(torch.nan if output.is_floating_point() else 0)
        return result


def tensors(result):
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def address_of(t):
    """Its memory as it is now, whatever becomes of the tensor."""
    with torch._C._DisableTorchDispatch():
        return t.data
