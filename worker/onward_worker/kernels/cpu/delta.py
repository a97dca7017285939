"""The parts of the gated delta rule, for one head of one sequence.

A matrix is stored as strips of 32 columns. A strip stays in the first-level cache while a run of
tokens goes by, and each token passes over it once. A token's record is its query, key, decay,
strength and value.
"""

import math
from typing import Any

from onward_worker.kernels.cpu.compiler import inline, subroutine
from onward_worker.kernels.cpu.functions import silu
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.vectors import load, multiply_add, prefetch, splat, store, total
from onward_worker.kernels.operands import RECENT_TOKENS
from onward_worker.kernels.ops import STRIP, UNIT_EPS

assert STRIP == LANES, "a strip's row is one vector"


@inline
def inputs_at(inputs: Any, position: int) -> Pointer:
    new, width, cached, ring, remembered = inputs
    if position < cached:
        return ring + position % RECENT_TOKENS * remembered
    return new + position * width


@subroutine
def convolve(token: Any, first: int, count: int, out: Pointer) -> Any:
    """Writes whole vectors, so zeros may follow. Returns the factor that makes the length 1."""
    inputs, position, (convolution, convolved, taps) = token
    squares = splat(0.0)
    for i in range(0, count, LANES):
        mixed, at = splat(0.0), first + i
        for age in range(min(taps, position + 1)):
            tap = load(convolution + (taps - 1 - age) * convolved + at, count - i)
            mixed = multiply_add(
                load(inputs_at(inputs, position - age) + at, count - i), tap, mixed
            )
        mixed = silu(mixed)
        squares = multiply_add(mixed, mixed, squares)
        store(out + i, mixed)
    return 1 / math.sqrt(total(squares) + UNIT_EPS)


@inline
def scale(row: Pointer, count: int, factor: Any) -> None:
    for i in range(0, count, LANES):
        store(row + i, load(row + i) * factor)


@inline
def softplus(x: Any) -> Any:
    return max(x, 0.0) + math.log1p(math.exp(-abs(x)))


@subroutine
def recur(
    strip: Pointer,
    into: Pointer,
    record: Pointer,
    record_size: int,
    tokens: int,
    key_dim: int,
    column: int,
) -> None:
    """Replaces each token's value with its answer. Its pass also tries the next token's key."""
    recalled = splat(0.0)
    for i in range(key_dim):
        prefetch(strip + (key_dim + i) * LANES)
        prefetch(strip + (key_dim + i) * LANES + LANES // 2)
        recalled = multiply_add(load(strip + i * LANES), record[key_dim + i], recalled)
    for left in range(tokens - 1, -1, -1):
        key, rest, following = record + key_dim, record + 2 * key_dim, min(left, 1) * record_size
        decay, value = rest[0], rest + 2 + column
        change = (load(value) - recalled * decay) * rest[1]
        answer = recalled = splat(0.0)
        for i in range(key_dim):
            row = multiply_add(load(strip + i * LANES), decay, change * key[i])
            store(into + i * LANES, row)
            answer = multiply_add(row, record[i], answer)
            recalled = multiply_add(row, key[following + i], recalled)
        store(value, answer)
        strip, record = into, record + following
