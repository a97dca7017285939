"""Splits a matrix into a size for each row, a size for each column, and entries of about 1.

A row of integers has one scale, so large columns would leave few bits for the others. Packing
divides each column by its size, and a matmul multiplies its input by the same. An input then counts
for as much as it adds to the outputs, however a checkpoint shares that between the two.
"""

import math

import torch
from torch import Tensor

from onward_worker.kernels.cpu.launching import launch
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.vectors import load, multiply_add, splat, store, total

_ROUNDS = 3
_SAMPLED_ROWS = 256
"""For every round but the last."""
_BLOCKS = 4
"""Whatever the number of threads, so that it cannot change a sum."""


def equalize(matrices: Tensor, input_sizes: Tensor | None) -> tuple[Tensor, Tensor]:
    """The sizes of the rows and columns of each of [count, rows, width], by Sinkhorn's iteration.

    One round would not do: a few large columns skew the rows' sizes, and the other way round.
    """
    count, rows, width = matrices.shape
    row_sizes, column_sizes = torch.empty(count, rows), torch.zeros(count, width)
    for stride in [max(rows // _SAMPLED_ROWS, 1)] * (_ROUNDS - 1) + [1]:
        squares = torch.zeros(count, _BLOCKS, width)
        # A column that was all zeros in a sample may not be in the other rows.
        given = (matrices, rows, width, stride, 1 / column_sizes.where(column_sizes > 0, 1))
        launch(_measure, matrices, *given, row_sizes, squares, splits=_BLOCKS)
        column_sizes = (squares.cumsum(1)[:, -1] * stride / rows).sqrt()
    if input_sizes is not None:
        # Where a large column meets a large input, enlarging the input costs more than it gains.
        usual = (column_sizes * input_sizes).nanmedian(1, keepdim=True).values
        column_sizes = column_sizes.fmin(usual.where(usual > 0, math.inf) / input_sizes)
    return row_sizes, column_sizes


def _measure(
    task: int,
    _: int,
    matrices: Pointer,
    rows: int,
    width: int,
    stride: int,
    inverse_sizes: Pointer,
    row_sizes: Pointer,
    squares: Pointer,
) -> None:
    matrix, block = divmod(task, _BLOCKS)
    factors, sums = inverse_sizes + matrix * width, squares + task * width
    first = matrix * rows
    for row in range(block * rows // _BLOCKS, (block + 1) * rows // _BLOCKS, stride):
        source, own = matrices + (first + row) * width, splat(0.0)
        for i in range(0, width, LANES):
            x = load(source + i, width - i) * load(factors + i, width - i)
            own = multiply_add(x, x, own)
        row_sizes[first + row] = size = math.sqrt(total(own) / width)
        if not 0 < size < math.inf:  # A damaged row must not spoil the others.
            continue
        for i in range(0, width, LANES):
            x = load(source + i, width - i) * (1 / size)
            store(sums + i, multiply_add(x, x, load(sums + i, width - i)), width - i)
