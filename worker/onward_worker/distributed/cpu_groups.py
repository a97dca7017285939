"""Groups of ranks on the CPU kernels: in shared memory on one host, and else through Gloo."""

import functools
import mmap
from collections.abc import Callable

import torch
from torch import Tensor

from onward_worker.distributed.groups import DPMetadata, RankGroup, TorchGroup
from onward_worker.kernels.cpu import collectives
from onward_worker.kernels.cpu.launching import call_on_host, launch, output


class MailboxGroup(RankGroup):
    def __init__(self, rank: int, size: int, memory: mmap.mmap) -> None:
        self.rank, self.size = rank, size
        self._mailboxes = torch.frombuffer(memory, dtype=torch.float32)

    def all_reduce(self, x: Tensor) -> Tensor:
        self._launch(collectives.share, x, x, x.shape[1], x, x.shape[1], 0)
        return x

    def gather_columns(self, x: Tensor, total: int) -> Tensor:
        out = output(x, total)
        self._launch(collectives.share, x, x, x.shape[1], out, total, self.part_width(total))
        return out

    def gather_rows(self, x: Tensor, dp_metadata: DPMetadata) -> Tensor:
        out = output(dp_metadata.rows, x.shape[1])
        self._launch(collectives.gather_rows, out, dp_metadata.counts, x, x.shape[1], out)
        return out

    def return_rows(
        self, parts: Tensor, dp_metadata: DPMetadata, x: Tensor, addend: Tensor | None
    ) -> Tensor:
        out, more = output(x, x.shape[1]), (x, False) if addend is None else (addend, True)
        self._launch(
            collectives.return_rows, parts, dp_metadata.counts, parts, x.shape[1], *more, out
        )
        return out

    def _launch(self, kernel: Callable[..., None], over: Tensor, *arguments: Tensor | int) -> None:
        """As one task. `over` has as many rows on every rank."""
        group = (self._mailboxes, self.rank, self.size)
        launch(kernel, over, *group, *arguments, rows_per_task=1 << 30)


class GlooGroup(TorchGroup):
    """A recording returns to Python for each collective."""

    def _output(self, like: Tensor, width: int, rows: Tensor) -> Tensor:
        return output(rows, width)

    def _call(self, function: Callable[..., object], *tensors: Tensor) -> None:
        call_on_host(functools.partial(super()._call, function), *tensors)
