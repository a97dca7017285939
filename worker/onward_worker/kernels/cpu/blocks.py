"""How every matmul divides into tasks, each a block of rows by 32 outputs, and how a task ends."""

from typing import Any

import numpy as np

from onward_worker.kernels.cpu.compiler import inline
from onward_worker.kernels.cpu.functions import activate
from onward_worker.kernels.cpu.primitive import LANES, Pointer, Vector
from onward_worker.kernels.cpu.tiles import TILE_ROWS
from onward_worker.kernels.cpu.vectors import load, prefetch, recast, store

BLOCK_ROWS = 132
"""Rows that share one unpacking of the weights, and stay in the core's own cache."""
ENCODE_ROWS = 8
PREFETCH_BYTES = 6144


@inline
def block_height(rows: int) -> int:
    """Shares the rows evenly among as few blocks as can hold them."""
    return -(-rows // (TILE_ROWS * -(-rows // BLOCK_ROWS))) * TILE_ROWS


@inline
def find_block(
    task: int, rows: int, outputs: int, tiles: Pointer, stacked: int, matrix: Pointer, stride: int
) -> tuple[Any, Any, Any, Any]:
    """A task's strip of the matrix, its first output, its first row and its number of rows.

    Strips lie `stride` apart. With `stacked` matrices, `rows` counts the `tiles`, each of which
    names a matrix, a first row and a count.
    """
    strips = -(-outputs // LANES)
    block, strip = divmod(task, strips)
    if not stacked:
        first = block * block_height(rows)
        return strip, strip * LANES, first, min(block_height(rows), rows - first)
    tile = tiles + 3 * block
    if strip == strips - 1 and block + 1 < rows:  # The stream is about to jump.
        upcoming = recast(matrix + tile[3] * strips * stride, np.uint8)
        for line in range(0, PREFETCH_BYTES, 64):
            prefetch(upcoming + line)
    return tile[0] * strips + strip, strip * LANES, np.int64(tile[1]), np.int64(tile[2])


@inline
def store_outputs(
    into: Pointer, y: Vector, count: int, panel: int, gated: int, activation: int
) -> None:
    """A gated layer's panels alternate, so the second finds its gates in place."""
    if gated and panel % 2:
        y = y * load(into, count)
    elif gated or activation:
        y = activate(y, activation)
    store(into, y, count)
