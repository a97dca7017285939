"""The products of a mixture of experts, and their sum. The inner kernel is the dense layers'."""

import ctypes
import math
import mmap

from torch import Tensor

from onward_worker.kernels.cpu.encoding import padded
from onward_worker.kernels.cpu.launching import launch, output, task_rows
from onward_worker.kernels.cpu.matmul import EncodedRows, encode_row, multiply_rows
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.routing import CountedRoutes
from onward_worker.kernels.cpu.vectors import load, multiply_add, scratch, splat, store
from onward_worker.kernels.cpu.weights import PackedWeight
from onward_worker.kernels.ops import ELSEWHERE

_TOKENS = 4


def expert_linear(x: Tensor, weight: PackedWeight, routes: CountedRoutes) -> Tensor:
    choices = routes.places.shape[1]
    rows = EncodedRows.allocate(x, weight, choices)
    source = (x, weight.input_scales, weight.inputs, _max_input_norm(weight), x.ndim == 2)
    launch(_encode_tile, routes.tile_count, *source, routes.tokens, routes.tiles, *rows)
    out = output(x, choices, weight.outputs)
    multiply_rows(rows, weight, out, routes.tiles, routes.tile_count)
    return out


def _max_input_norm(weight: PackedWeight) -> int:
    """Safe for any weights of this format, since a recording outlives the experts in a stack."""
    length = math.sqrt(2 * weight.words)
    return int(0.999 * 2**31 / (2 ** (weight.bits - 1) * length) - length / 2)


def _encode_tile(
    task: int,
    _: int,
    x: Pointer,
    input_scales: Pointer,
    width: int,
    max_norm: int,
    by_token: int,
    tokens: Pointer,
    tiles: Pointer,
    encoded: Pointer,
    block_stride: int,
    scales: Pointer,
    surplus: Pointer,
) -> None:
    """Each expert has input scales of its own, so a token is encoded for each of its choices."""
    rotated, into = scratch(x, padded(width)), (encoded, block_stride, scales, surplus)
    tile = tiles + 3 * task
    factors = input_scales + tile[0] * width
    for place in range(tile[1], tile[1] + tile[2]):
        row = tokens[place] if by_token else place
        encode_row(x + row * width, factors, width, max_norm, rotated, into, place)


def combine_experts(rows: Tensor, places: Tensor, shares: Tensor, shared: Tensor | None) -> Tensor:
    _, choices, width = rows.shape
    out, addend = output(rows, width), (rows, False) if shared is None else (shared, True)
    launch(_combine, out, rows, places, shares, choices, width, *addend, out, rows_per_task=_TOKENS)
    return out


def _combine(
    task: int,
    tokens: int,
    rows: Pointer,
    places: Pointer,
    shares: Pointer,
    choices: int,
    width: int,
    shared: Pointer,
    has_shared: int,
    out: Pointer,
) -> None:
    for token in task_rows(task, tokens, _TOKENS):
        for i in range(0, width, LANES):
            at, left = token * width + i, width - i
            sums = load(shared + at, left) if has_shared else splat(0.0)
            for cell in range(token * choices, (token + 1) * choices):
                if places[cell] != ELSEWHERE:
                    row = load(rows + places[cell] * width + i, left)
                    sums = multiply_add(row, shares[cell], sums)
            store(out + at, sums, left)


def replace_expert(stack: PackedWeight, index: int, incoming: PackedWeight) -> None:
    panels = slice(index * len(incoming.matrix), (index + 1) * len(incoming.matrix))
    stack.matrix[panels], stack.scales[panels] = incoming.matrix, incoming.scales
    stack.surplus[panels], stack.input_scales[index] = incoming.surplus, incoming.input_scales[0]
    # Weights lie end to end in memory that is never freed piecemeal, so give its pages back.
    start = incoming.matrix.data_ptr()
    first, end = -(-start // mmap.PAGESIZE), (start + incoming.matrix.nbytes) // mmap.PAGESIZE
    region = (ctypes.c_size_t(pages * mmap.PAGESIZE) for pages in (first, max(end - first, 0)))
    ctypes.CDLL(None).madvise(*region, mmap.MADV_DONTNEED)
