"""The most that the CPU kernels could do: their own loops, with nothing else in the way."""

import numpy as np
import torch

from onward_worker import host
from onward_worker.doctor.harness import Work
from onward_worker.kernels.cpu import memory
from onward_worker.kernels.cpu.launching import launch
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.tile_primitives import ROW_WORDS
from onward_worker.kernels.cpu.tiles import TILE_ROWS, crossed_words, multiply
from onward_worker.kernels.cpu.vectors import load, prefetch, recast, splat, total

_STREAM_BYTES = 768 << 20
"""More than a cache holds."""
_TASK_WORDS = 1 << 18
_AHEAD_WORDS = 1024
_MATMULS_PER_TASK = 1000


def stream() -> Work:
    shape = (_STREAM_BYTES // (4 * _TASK_WORDS), _TASK_WORDS)
    words = memory.as_tensor(memory.reserve(_STREAM_BYTES), shape, torch.int32).fill_(1)
    sums = torch.empty(len(words), dtype=torch.int32)
    return Work(lambda: launch(_read, words, words, sums), _STREAM_BYTES)


def _read(task: int, _: int, words: Pointer, sums: Pointer) -> None:
    running = splat(0)
    for i in range(task * _TASK_WORDS, (task + 1) * _TASK_WORDS, LANES):
        prefetch(words + i + _AHEAD_WORDS)
        prefetch(words + i + _AHEAD_WORDS + LANES // 2)
        running += load(words + i)
    sums[task] = total(running)


def matmul(dtype: torch.dtype) -> Work:
    """Anything but float32 runs on words that hold two 16-bit integers."""
    word, per_word = (torch.float32, 1) if dtype == torch.float32 else (torch.int32, 2)
    operands = torch.randint(1 << 30, (LANES + TILE_ROWS, ROW_WORDS)).to(word)
    sums = torch.empty(16 * host.thread_count(), TILE_ROWS, LANES, dtype=word)
    terms = len(sums) * _MATMULS_PER_TASK * TILE_ROWS * ROW_WORDS * per_word * LANES
    return Work(lambda: launch(_multiply, sums, operands, sums), operands.nbytes, 2 * terms)


def _multiply(task: int, _: int, panel: Pointer, out: Pointer) -> None:
    x, sums = panel + LANES * ROW_WORDS, out + task * TILE_ROWS * LANES
    crossed, ahead = crossed_words(x, ROW_WORDS), recast(panel, np.uint8)
    for turn in range(_MATMULS_PER_TASK):
        multiply(sums, x, panel, TILE_ROWS, ROW_WORDS, crossed, turn == 0, ahead, 0)
