"""Collectives through shared memory, for ranks on one host.

Each rank has a counter and two buffers, which it fills in turn. Once all counters have reached
a round, all ranks have finished with the round before, whose buffer is free again.
"""

from typing import Any

import numpy as np

from onward_worker.kernels.cpu.compiler import inline
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.thread_primitives import publish, read
from onward_worker.kernels.cpu.threads import relax
from onward_worker.kernels.cpu.vectors import copy, load, recast, store

_BUFFER_FLOATS = 1 << 19
_COUNTER_FLOATS = 32
MAILBOX_BYTES = 4 * (_COUNTER_FLOATS + 2 * _BUFFER_FLOATS)
"""For each rank."""


def share(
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
        count = min(at_once, rows - first)
        turn = _post(mailboxes, rank, x + first * width, count * width)
        for other in range(size):
            theirs, into = _wait(mailboxes, other, turn), out + first * total
            if step:
                columns = min(step, total - other * step)
                for row in range(count):
                    copy(into + row * total + other * step, theirs + row * columns, 4 * columns)
            else:
                _accumulate(into, theirs, count * total, other == 0)


def gather_rows(
    _: int,
    _rows: int,
    mailboxes: Pointer,
    rank: int,
    size: int,
    counts: Pointer,
    x: Pointer,
    width: int,
    out: Pointer,
) -> None:
    at_once, most = _BUFFER_FLOATS // width, 0
    for other in range(size):
        most = max(most, counts[other])
    for first in range(0, most, at_once):
        own = max(min(at_once, counts[rank] - first), 0)
        turn, into = _post(mailboxes, rank, x + first * width, own * width), out + first * width
        for other in range(size):
            count = max(min(at_once, counts[other] - first), 0)
            copy(into, _wait(mailboxes, other, turn), 4 * count * width)
            into += counts[other] * width


def return_rows(
    _: int,
    rows: int,
    mailboxes: Pointer,
    rank: int,
    size: int,
    counts: Pointer,
    parts: Pointer,
    width: int,
    addend: Pointer,
    has_addend: int,
    out: Pointer,
) -> None:
    at_once, start = _BUFFER_FLOATS // width, 0
    for other in range(rank):
        start += counts[other]
    for first in range(0, rows, at_once):
        stop = min(first + at_once, rows)
        turn = _post(mailboxes, rank, parts + first * width, (stop - first) * width)
        low = max(first, start)
        count = max(min(stop, start + counts[rank]) - low, 0)
        for other in range(size):
            theirs = _wait(mailboxes, other, turn) + (low - first) * width
            _accumulate(out + (low - start) * width, theirs, count * width, other == 0)
    if has_addend:
        _accumulate(out, addend, counts[rank] * width, False)


@inline
def _post(mailboxes: Pointer, rank: int, values: Pointer, count: int) -> Any:
    """Begins a round, and returns its number. The rank must then `_wait` for every other."""
    turn = _counter(mailboxes, rank)[0] + 1
    copy(_buffer(mailboxes, rank, turn), values, 4 * count)
    publish(_counter(mailboxes, rank), turn)
    return turn


@inline
def _wait(mailboxes: Pointer, other: int, turn: int) -> Pointer:
    spins = 0
    while read(_counter(mailboxes, other)) < turn:
        spins = relax(spins)
    return _buffer(mailboxes, other, turn)


@inline
def _accumulate(sums: Pointer, values: Pointer, count: int, fresh: bool) -> None:
    if fresh:
        copy(sums, values, 4 * count)
        return
    for i in range(0, count, LANES):
        store(sums + i, load(sums + i, count - i) + load(values + i, count - i), count - i)


@inline
def _counter(mailboxes: Pointer, rank: int) -> Pointer:
    return recast(mailboxes + rank * (MAILBOX_BYTES // 4), np.int64)


@inline
def _buffer(mailboxes: Pointer, rank: int, turn: int) -> Pointer:
    return mailboxes + rank * (MAILBOX_BYTES // 4) + _COUNTER_FLOATS + turn % 2 * _BUFFER_FLOATS
