"""The products of a mixture of experts, and their sum. The inner kernel is the dense layers'."""

import ctypes
import math
import mmap

import numpy as np
from torch import Tensor

from onward_worker.kernels.cpu.encoding import padded
from onward_worker.kernels.cpu.launching import launch, output, task_rows
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.products import EncodedRows, encode_row, multiply_rows
from onward_worker.kernels.cpu.routing import CountedRoutes
from onward_worker.kernels.cpu.tile_primitives import ROW_WORDS
from onward_worker.kernels.cpu.vectors import copy, load, multiply_add, scratch, splat, store
from onward_worker.kernels.cpu.weights import PackedWeight
from onward_worker.kernels.expert_ops import ELSEWHERE

_TOKENS = 4


def expert_linear(x: Tensor, weight: PackedWeight, routes: CountedRoutes) -> Tensor:
    choices = routes.places.shape[1]
    rows = EncodedRows.allocate(x, weight, choices)
    source = (x, weight.inputs, _max_input_norm(weight), x.ndim == 2, routes.places, choices)
    launch(_encode_choices, x, *source, weight.words, *rows, rows_per_task=_TOKENS)
    out = output(x, choices, weight.outputs)
    multiply_rows(rows, weight, out, routes.tiles, routes.tile_count)
    return out


def _max_input_norm(weight: PackedWeight) -> int:
    """Safe for any weights of this format, since a recording outlives the experts in a stack."""
    length = math.sqrt(2 * weight.words)
    return int(0.999 * 2**31 / (2 ** (weight.bits - 1) * length) - length / 2)


def _encode_choices(
    task: int,
    tokens: int,
    x: Pointer,
    width: int,
    max_norm: int,
    by_token: int,
    places: Pointer,
    choices: int,
    words: int,
    encoded: Pointer,
    block_stride: int,
    scales: Pointer,
    surplus: Pointer,
) -> None:
    """A token's row is encoded once, and copied to the places of its other choices."""
    rotated, into = scratch(x, padded(width)), (encoded, block_stride, scales, surplus)
    for token in task_rows(task, tokens, _TOKENS):
        first = np.int32(ELSEWHERE)
        for cell in range(token * choices, (token + 1) * choices):
            place = places[cell]
            if place == ELSEWHERE:
                continue
            if first == ELSEWHERE or not by_token:
                row = token if by_token else place
                encode_row(x + row * width, width, max_norm, rotated, into, place)
                first = place
                continue
            scales[place], surplus[place] = scales[first], surplus[first]
            for done in range(0, words, ROW_WORDS):
                block = encoded + done // ROW_WORDS * block_stride
                size = 4 * min(ROW_WORDS, words - done)
                copy(block + place * ROW_WORDS, block + first * ROW_WORDS, size)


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
    stack.surplus[panels] = incoming.surplus
    # Weights lie end to end in memory that is never freed piecemeal, so give its pages back.
    start = incoming.matrix.data_ptr()
    first, end = -(-start // mmap.PAGESIZE), (start + incoming.matrix.nbytes) // mmap.PAGESIZE
    region = (ctypes.c_size_t(pages * mmap.PAGESIZE) for pages in (first, max(end - first, 0)))
    ctypes.CDLL(None).madvise(*region, mmap.MADV_DONTNEED)
