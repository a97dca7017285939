"""Runs a list of launches in one native call, on persistent threads.

Every task ever opened has a ticket, which a thread claims from a counter. The caller opens one
launch at a time and waits for its tasks, not for the threads, so a helper that has lost its core
holds nobody up unless it is inside a task.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from onward_worker import host
from onward_worker.kernels.cpu.compiler import compile_native, inline
from onward_worker.kernels.cpu.primitive import Pointer
from onward_worker.kernels.cpu.thread_primitives import (
    MAX_ARGUMENTS,
    call,
    claim,
    increment,
    pause,
    publish,
    read,
    yield_core,
)
from onward_worker.kernels.cpu.vectors import recast

# A launch is a row of int64: these fields, then the kernel's arguments.
_KERNEL, _ROWS_ADDRESS, _ROWS_PER_TASK, _SPLITS, _ARGUMENTS = range(5)
LAUNCH_WORDS = _ARGUMENTS + MAX_ARGUMENTS

# The board that threads share. Waiting for tasks to finish watches a cache line of its own.
_CLAIMED, _OPENED, _FIRST_TICKET, _LAUNCH, _ROWS, _RUNNING, _FINISHED = 0, 1, 2, 3, 4, 5, 16

_SPINS_BEFORE_YIELDING = 200
_SPINS_BEFORE_SLEEPING = 5000


def count() -> int:
    return len(_pool(os.getpid()).wakers) + 1


def run(launches: NDArray[np.int64]) -> None:
    _pool(os.getpid()).run(launches)


class _Pool:
    def __init__(self, threads: int) -> None:
        self._board = np.zeros(40, np.int64)
        self._address = -(-self._board.ctypes.data // 128) * 128
        self._lead = compile_native(_lead, (types.int64,) * 3).ctypes
        self._lock = threading.Lock()
        self.wakers = [threading.Event() for _ in range(threads - 1)]
        assist = compile_native(_assist, (types.int64,)).ctypes
        for waker in self.wakers:
            threading.Thread(target=self._serve, args=(waker, assist), daemon=True).start()

    def run(self, launches: NDArray[np.int64]) -> None:
        with self._lock:
            for waker in self.wakers:
                waker.set()
            self._lead(self._address, launches.ctypes.data, len(launches))

    def _serve(self, waker: threading.Event, assist: Callable[[int], None]) -> None:
        while waker.wait():
            waker.clear()
            assist(self._address)


@functools.cache
def _pool(_process_id: int) -> _Pool:
    return _Pool(host.thread_count())


def _lead(board_address: int, launches: int, count: int) -> None:
    board = recast(board_address, np.int64)
    publish(board + _RUNNING, 1)
    for index in range(count):
        address = launches + index * LAUNCH_WORDS * 8
        launch = recast(address, np.int64)
        rows = recast(launch[_ROWS_ADDRESS], np.int64)[0]
        tasks = -(-rows // launch[_ROWS_PER_TASK]) * launch[_SPLITS]
        if tasks == 1:
            call(launch[_KERNEL], 0, rows, launch + _ARGUMENTS)
            continue
        opened = board[_OPENED]
        board[_FIRST_TICKET], board[_LAUNCH], board[_ROWS] = opened, address, rows
        publish(board + _OPENED, opened + tasks)
        _work(board)
        spins = 0
        while read(board + _FINISHED) < opened + tasks:
            spins = _relax(spins)
    publish(board + _RUNNING, 0)


def _assist(board_address: int) -> None:
    """Returns once the board has been idle for a few milliseconds."""
    board, spins = recast(board_address, np.int64), 0
    while spins < _SPINS_BEFORE_SLEEPING or read(board + _RUNNING):
        spins = 0 if _work(board) else _relax(spins)


@inline
def _work(board: Pointer) -> bool:
    worked = False
    while True:
        ticket = read(board + _CLAIMED)
        if ticket >= read(board + _OPENED):
            return worked
        if claim(board + _CLAIMED, ticket):
            # The board cannot move on to another launch while this task is unfinished.
            launch = recast(board[_LAUNCH], np.int64)
            call(launch[_KERNEL], ticket - board[_FIRST_TICKET], board[_ROWS], launch + _ARGUMENTS)
            increment(board + _FINISHED)
            worked = True


@inline
def _relax(spins: Any) -> Any:
    if spins < _SPINS_BEFORE_YIELDING:
        pause()
    else:
        yield_core()
    return spins + 1
