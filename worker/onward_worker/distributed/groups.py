"""Groups of ranks, and the operations that all ranks of a group make together."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, distributed

from onward_protocol.arrays import ceil_div
from onward_protocol.errors import OnwardError
from onward_protocol.parallel import Rank
from onward_worker.kernels.operands import Shard

_ALIGNMENTS = (64, 16, 1)
"""Matmuls work on 64 inputs at a time."""


class DPMetadata(NamedTuple):
    """One step's tokens on all the ranks of a data group, end to end."""

    counts: Tensor
    """By rank. On the host, whatever the device."""
    rows: Tensor
    """Has a row for each of them."""


class RankGroup:
    """This base class is a rank alone. Every rank of a group gets the same bits."""

    rank, size = 0, 1

    def part(self, total: int) -> Shard:
        width = self.part_width(total)
        return Shard(total, self.rank * width, min((self.rank + 1) * width, total))

    def part_width(self, total: int) -> int:
        """Of every part but the last, which may be narrower."""
        for unit in _ALIGNMENTS:
            width = ceil_div(total, self.size * unit) * unit
            if width * (self.size - 1) < total:
                return min(width, total)
        raise OnwardError(f"a dimension of {total} cannot be divided among {self.size} ranks")

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums in place."""
        return x

    def gather_columns(self, x: Tensor, total: int) -> Tensor:
        """Joins each rank's `part` of the columns."""
        return x

    def gather_rows(self, x: Tensor, dp_metadata: DPMetadata) -> Tensor:
        """Sends this rank's rows to every rank, and returns everyone's.

        Even a rank that holds none of a token's experts gets it. So sizes follow from the
        scheduler's token counts, and a GPU never waits for the host.
        """
        return x

    def return_rows(
        self, parts: Tensor, dp_metadata: DPMetadata, x: Tensor, addend: Tensor | None
    ) -> Tensor:
        """The way back: for each row of `x`, every rank's part in rank order, and then `addend`."""
        raise NotImplementedError

    def least(self, values: ArrayLike) -> NDArray[Any]:
        """On the host. What ranks measure differs, and what they decide from it must not."""
        own = np.asarray(values)
        if self.size == 1 or not own.size:
            return own
        width = ceil_div(own.size, _ALIGNMENTS[0]) * _ALIGNMENTS[0]
        row = torch.zeros(1, width)
        row.numpy()[0, : own.size] = own.ravel()
        table = self.gather_columns(row, self.size * width).numpy().reshape(self.size, width)
        least: NDArray[Any] = table[:, : own.size].min(0).reshape(own.shape).astype(own.dtype)
        return least


class Ranks(NamedTuple):
    """A worker's groups."""

    tensor: RankGroup = RankGroup()
    """Those that share its batches, and divide the layers."""
    data: RankGroup = RankGroup()
    """Those with its tensor rank."""
    world: RankGroup = RankGroup()
    layout: Rank = Rank()


class TorchGroup(RankGroup):
    """On torch.distributed. A GPU's graphs capture these like any kernel."""

    def __init__(self, group: distributed.ProcessGroup, ordered: bool) -> None:
        """Unless `ordered`, the order of a sum depends on the element's place in the batch.

        With it, three or more ranks gather their parts and add them in rank order.
        """
        self.rank, self.size, self._group = group.rank(), group.size(), group
        self._ordered = ordered

    def all_reduce(self, x: Tensor) -> Tensor:
        self._call(self._all_reduce, x)
        return x

    def _all_reduce(self, x: Tensor) -> None:
        if self._ordered and self.size > 2:  # Two give the same sum in either order.
            x.copy_(_add_in_order(*self._gather(x)))
        else:
            distributed.all_reduce(x, group=self._group)

    def gather_columns(self, x: Tensor, total: int) -> Tensor:
        out = self._output(x, total, x)
        self._call(self._gather_columns, x, out)
        return out

    def _gather_columns(self, x: Tensor, out: Tensor) -> None:
        total = out.shape[1]
        padded = torch.nn.functional.pad(x, (0, self.part_width(total) - x.shape[1]))
        out.copy_(torch.cat(self._gather(padded), dim=1)[:, :total])

    def _gather(self, x: Tensor) -> list[Tensor]:
        parts = list(x.new_empty(self.size, *x.shape))
        distributed.all_gather(parts, x, group=self._group)
        return parts

    def gather_rows(self, x: Tensor, dp_metadata: DPMetadata) -> Tensor:
        out = self._output(x, x.shape[1], dp_metadata.rows)
        self._call(functools.partial(self._gather_rows, dp_metadata.counts), out, x)
        return out

    def _gather_rows(self, counts: Tensor, out: Tensor, x: Tensor) -> None:
        sent, splits = x.repeat(self.size, 1), [len(x)] * self.size
        distributed.all_to_all_single(out, sent, counts.tolist(), splits, group=self._group)

    def return_rows(
        self, parts: Tensor, dp_metadata: DPMetadata, x: Tensor, addend: Tensor | None
    ) -> Tensor:
        out, more = self._output(x, x.shape[1], x), () if addend is None else (addend,)
        self._call(functools.partial(self._return_rows, dp_metadata.counts), parts, out, *more)
        return out

    def _return_rows(self, counts: Tensor, parts: Tensor, out: Tensor, *more: Tensor) -> None:
        own, splits = out.new_empty(self.size, *out.shape), [len(out)] * self.size
        received = own.flatten(0, 1)
        distributed.all_to_all_single(received, parts, splits, counts.tolist(), group=self._group)
        out.copy_(_add_in_order(*own, *more))

    def _output(self, like: Tensor, width: int, rows: Tensor) -> Tensor:
        return like.new_empty(len(rows), width)

    def _call(self, function: Callable[..., object], *tensors: Tensor) -> None:
        """The first tensor has as many rows on every rank."""
        if len(tensors[0]):
            function(*tensors)


def _add_in_order(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(torch.add, others, first.float())
