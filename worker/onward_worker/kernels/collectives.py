"""Groups of ranks, and the operations that all ranks of a group make together."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, distributed

from onward_protocol.errors import OnwardError

_ALIGNMENTS = (64, 16, 1)
"""Products work on 64 inputs at a time."""


class Part(NamedTuple):
    """What one rank has of a dimension."""

    total: int
    start: int
    stop: int

    @classmethod
    def of(cls, size: "int | Part") -> "Part":
        return size if isinstance(size, Part) else cls(size, 0, size)

    @property
    def size(self) -> int:
        return self.stop - self.start

    def times(self, factor: int) -> "Part":
        return Part(*(factor * value for value in self))


class Group:
    """This base class is a rank alone. Every rank of a group gets the same bits."""

    rank, size = 0, 1

    def part(self, total: int) -> Part:
        width = self.part_width(total)
        return Part(total, self.rank * width, min((self.rank + 1) * width, total))

    def part_width(self, total: int) -> int:
        """Of every part but the last, which may be narrower."""
        for unit in _ALIGNMENTS:
            width = -(-total // (self.size * unit)) * unit
            if width * (self.size - 1) < total:
                return min(width, total)
        raise OnwardError(f"a dimension of {total} cannot be divided among {self.size} ranks")

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums in place."""
        return x

    def gather_columns(self, x: Tensor, total: int) -> Tensor:
        """Joins each rank's `part` of the columns."""
        return x

    def least(self, values: ArrayLike) -> NDArray[Any]:
        """On the host. What ranks measure differs, and what they decide from it must not."""
        own = np.asarray(values)
        if self.size == 1 or not own.size:
            return own
        width = -(-own.size // _ALIGNMENTS[0]) * _ALIGNMENTS[0]
        row = torch.zeros(1, width)
        row.numpy()[0, : own.size] = own.ravel()
        table = self.gather_columns(row, self.size * width).numpy().reshape(self.size, width)
        least: NDArray[Any] = table[:, : own.size].min(0).reshape(own.shape).astype(own.dtype)
        return least


class Ranks(NamedTuple):
    """A worker's groups."""

    tensor: Group = Group()
    """Those that share its batches, and divide the layers."""
    data: Group = Group()
    """Those with its tensor rank."""
    world: Group = Group()


class TorchGroup(Group):
    """On torch.distributed. A GPU's graphs capture these like any kernel."""

    def __init__(self, group: distributed.ProcessGroup) -> None:
        self.rank, self.size, self._group = group.rank(), group.size(), group

    def all_reduce(self, x: Tensor) -> Tensor:
        self._call(lambda live: distributed.all_reduce(live, group=self._group), x)
        return x

    def gather_columns(self, x: Tensor, total: int) -> Tensor:
        out = self._output(x, total)
        self._call(self._gather_columns, x, out)
        return out

    def _gather_columns(self, x: Tensor, out: Tensor) -> None:
        total = out.shape[1]
        padded = torch.nn.functional.pad(x, (0, self.part_width(total) - x.shape[1]))
        parts = padded.new_empty(self.size * len(x), padded.shape[1])
        distributed.all_gather_into_tensor(parts, padded, group=self._group)
        out.copy_(torch.cat(parts.split(len(x)), dim=1)[:, :total])  # type: ignore[no-untyped-call]

    def _output(self, like: Tensor, width: int) -> Tensor:
        return like.new_empty(len(like), width)

    def _call(self, function: Callable[..., object], *tensors: Tensor) -> None:
        if len(tensors[0]):
            function(*tensors)
