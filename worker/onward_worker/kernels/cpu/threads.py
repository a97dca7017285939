"""Runs a list of launches in one native call, on persistent threads.

Each thread owns an equal run of a launch's tasks, which keeps the same rows in the same core's
cache from launch to launch, and takes over others' tasks when its own are done. The caller waits
for tasks, not for threads, so a helper that has lost its core holds nobody up unless it is inside
a task.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward_worker import host
from onward_worker.kernels.cpu import kernel_cache
from onward_worker.kernels.cpu.compiler import inline
from onward_worker.kernels.cpu.primitive import Pointer
from onward_worker.kernels.cpu.thread_primitives import (
    MAX_ARGUMENTS,
    call,
    exchange,
    increase,
    now,
    pause,
    publish,
    read,
    yield_core,
)
from onward_worker.kernels.cpu.vectors import prefetch, recast

# A launch is a row of int64: these fields, then the kernel's arguments.
# STREAM and STREAM_BYTES are the weights that it, or else the next launch with any, will read.
_KERNEL, _ROWS_ADDRESS, _ROWS_PER_TASK, _SPLITS, STREAM, STREAM_BYTES, NANOSECONDS, ARGUMENTS = (
    range(8)
)
LAUNCH_WORDS = ARGUMENTS + MAX_ARGUMENTS

# The board that threads share, with 128 bytes between words that different threads write.
_LINE = 16
_OPEN, _LAUNCH, _ROWS, _RUNNING, _UPCOMING, _UPCOMING_BYTES = range(6)
_FINISHED, _CLAIMED = _LINE, 2 * _LINE

# _OPEN and each thread's _CLAIMED hold a launch's serial number above a count of tasks.
_COUNT_BITS = 24
_COUNT = (1 << _COUNT_BITS) - 1

_STACK_BYTES = 16 << 20
"""Kernels keep their scratch memory there, and a thread may otherwise get only 2 MB."""
_WARM_BYTES = 384 << 10
"""How much of its next weights a waiting helper fetches, well within a core's own cache."""
_SPINS_BEFORE_YIELDING = 200
_SPINS_BEFORE_SLEEPING = 5000


def run(launches: NDArray[np.int64]) -> None:
    _pool(os.getpid()).run(launches)


class _Pool:
    def __init__(self, threads: int) -> None:
        self._board = np.zeros(_CLAIMED + (threads + 1) * _LINE, np.int64)
        self._shared = (-(-self._board.ctypes.data // 128) * 128, threads)
        self._lead = _as_function(_lead, 4)
        self._assist = _as_function(_assist, 3)
        self._lock = threading.Lock()
        self._wakers = {thread: threading.Event() for thread in range(1, threads)}
        usual = threading.stack_size(_STACK_BYTES)
        for thread in self._wakers:
            threading.Thread(target=self._serve, args=(thread,), daemon=True).start()
        threading.stack_size(usual)

    def run(self, launches: NDArray[np.int64]) -> None:
        with self._lock:
            for waker in self._wakers.values():
                waker.set()
            self._lead(*self._shared, launches.ctypes.data, len(launches))

    def _serve(self, thread: int) -> None:
        while self._wakers[thread].wait():
            self._wakers[thread].clear()
            self._assist(*self._shared, thread)


def _as_function(kernel: Callable[..., None], arguments: int) -> Any:
    """A call releases the GIL."""
    kind = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)
    return kind(kernel_cache.load(kernel, (None,) * arguments))


@functools.cache
def _pool(_process_id: int) -> _Pool:
    return _Pool(host.thread_count())


def _lead(board_address: int, threads: int, launches: int, count: int) -> None:
    board, clock = recast(board_address, np.int64), now()
    publish(board + _RUNNING, 1)
    for index in range(count):
        address = launches + index * LAUNCH_WORDS * 8
        launch = recast(address, np.int64)
        rows = recast(launch[_ROWS_ADDRESS], np.int64)[0]
        tasks = -(-rows // launch[_ROWS_PER_TASK]) * launch[_SPLITS]
        if tasks == 1:
            call(launch[_KERNEL], 0, rows, launch + ARGUMENTS)
        elif tasks:
            upcoming = launch + LAUNCH_WORDS if index + 1 < count else launch
            board[_UPCOMING], board[_UPCOMING_BYTES] = upcoming[STREAM], upcoming[STREAM_BYTES]
            board[_LAUNCH], board[_ROWS] = address, rows
            opened, goal = (board[_OPEN] | _COUNT) + 1 + tasks, board[_FINISHED] + tasks
            publish(board + _OPEN, opened)
            _work(board, opened, threads, 0)
            spins = 0
            while read(board + _FINISHED) < goal:
                spins = relax(spins)
        earlier, clock = clock, now()
        launch[NANOSECONDS] = clock - earlier
    publish(board + _RUNNING, 0)


def _assist(board_address: int, threads: int, thread: int) -> None:
    """Returns once the board has been idle for a few milliseconds."""
    board, seen, spins = recast(board_address, np.int64), 0, 0
    share = warmed = 0
    while spins < _SPINS_BEFORE_SLEEPING or read(board + _RUNNING):
        opened = read(board + _OPEN)
        if opened != seen:
            upcoming = board[_UPCOMING] + board[_UPCOMING_BYTES] * thread // threads
            _work(board, opened, threads, thread)
            if upcoming != share:
                share, warmed = upcoming, 0
            seen, spins = opened, 0
        elif share and warmed < _WARM_BYTES:
            # The memory bus would stand idle during the small kernels between two matmuls.
            for line in range(0, 1024, 64):
                prefetch(recast(share + warmed + line, np.uint8))
            warmed += 1024
        else:
            spins = relax(spins)


@inline
def _work(board: Pointer, opened: int, threads: int, thread: int) -> None:
    tasks = opened & _COUNT
    serial = opened - tasks
    for turn in range(threads):
        owner, done = (thread + turn) % threads, 0
        first, end = tasks * owner // threads, tasks * (owner + 1) // threads
        counter = board + _CLAIMED + owner * _LINE
        while True:
            # An earlier launch's count means that none is claimed; a later one's, that all are.
            claimed = read(counter)
            task = first + max(claimed - serial, 0)
            if task >= end:
                break
            # A claim stalls the stream of weights, so claims are large until few tasks remain.
            count = (end - task + 2) // 3
            if exchange(counter, claimed, max(claimed, serial) + count):
                launch = recast(board[_LAUNCH], np.int64)
                for step in range(count):
                    call(launch[_KERNEL], task + step, board[_ROWS], launch + ARGUMENTS)
                done += count
        if done:
            increase(board + _FINISHED, done)


@inline
def relax(spins: Any) -> Any:
    if spins < _SPINS_BEFORE_YIELDING:
        pause()
    else:
        yield_core()
    return spins + 1
