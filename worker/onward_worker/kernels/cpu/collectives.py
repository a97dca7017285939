"""Collectives for the CPU kernels: through shared memory on one host, and else through Gloo.

In shared memory each rank has a counter and two buffers, which it fills in turn. Once all counters
have reached a round, all ranks have finished with the round before, whose buffer is free again.
"""

import functools
import mmap
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from onward_worker.kernels.collectives import Group, TorchGroup
from onward_worker.kernels.cpu.compiler import inline
from onward_worker.kernels.cpu.launching import call_on_host, launch, output
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.thread_primitives import publish, read
from onward_worker.kernels.cpu.threads import relax
from onward_worker.kernels.cpu.vectors import copy, load, recast, store

_BUFFER_FLOATS = 1 << 19
_COUNTER_FLOATS = 32
MAILBOX_BYTES = 4 * (_COUNTER_FLOATS + 2 * _BUFFER_FLOATS)
"""For each rank."""


class MailboxGroup(Group):
    def __init__(self, rank: int, size: int, memory: mmap.mmap) -> None:
        self.rank, self.size = rank, size
        self._mailboxes = torch.frombuffer(memory, dtype=torch.float32)

    def all_reduce(self, x: Tensor) -> Tensor:
        self._launch(x, x, step=0)
        return x

    def gather_columns(self, x: Tensor, total: int) -> Tensor:
        out = output(x, total)
        self._launch(x, out, self.part_width(total))
        return out

    def _launch(self, x: Tensor, out: Tensor, step: int) -> None:
        shapes = (x, x.shape[1], out, out.shape[1], step)
        launch(_share, x, self._mailboxes, self.rank, self.size, *shapes, rows_per_task=1 << 30)


def _share(
    _: int,
    rows: int,
    mailboxes: Pointer,
    rank: int,
    size: int,
    x: Pointer,
    width: int,
    out: Pointer,
    total: int,
    step: int,
) -> None:
    """Each rank's rows go `step` columns further right. With no step they are added, in order."""
    at_once = _BUFFER_FLOATS // (step or total)
    for first in range(0, rows, at_once):
        count, turn = min(at_once, rows - first), _counter(mailboxes, rank)[0] + 1
        copy(_buffer(mailboxes, rank, turn), x + first * width, 4 * count * width)
        publish(_counter(mailboxes, rank), turn)
        for other in range(size):
            spins = 0
            while read(_counter(mailboxes, other)) < turn:
                spins = relax(spins)
            theirs, into = _buffer(mailboxes, other, turn), out + first * total
            if step:
                columns = min(step, total - other * step)
                for row in range(count):
                    copy(into + row * total + other * step, theirs + row * columns, 4 * columns)
            elif other == 0:
                copy(into, theirs, 4 * count * total)
            else:
                for i in range(0, count * total, LANES):
                    left = count * total - i
                    store(into + i, load(into + i, left) + load(theirs + i, left), left)


@inline
def _counter(mailboxes: Pointer, rank: int) -> Pointer:
    return recast(mailboxes + rank * (MAILBOX_BYTES // 4), np.int64)


@inline
def _buffer(mailboxes: Pointer, rank: int, turn: int) -> Pointer:
    return mailboxes + rank * (MAILBOX_BYTES // 4) + _COUNTER_FLOATS + turn % 2 * _BUFFER_FLOATS


class GlooGroup(TorchGroup):
    """A recording returns to Python for each collective."""

    def _output(self, like: Tensor, width: int) -> Tensor:
        return output(like, width)

    def _call(self, function: Callable[..., object], *tensors: Tensor) -> None:
        call_on_host(functools.partial(super()._call, function), *tensors)
