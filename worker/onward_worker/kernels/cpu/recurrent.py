"""The gated delta rule, one token after another, so that chunks and batches change no result.

A matrix is stored as strips of 32 columns. A strip stays in the first-level cache while a run of
tokens goes by, and each token passes over it once. A token's record is its query, key, decay,
strength and value.
"""

import math
from typing import Any

from torch import Tensor

from onward_worker.kernels.cpu.compiler import inline, subroutine
from onward_worker.kernels.cpu.functions import gate, silu
from onward_worker.kernels.cpu.launching import launch, output, task_rows
from onward_worker.kernels.cpu.norms import rms_norm
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.vectors import (
    copy,
    load,
    multiply_add,
    prefetch,
    scratch,
    splat,
    store,
    total,
)
from onward_worker.kernels.operands import RECENT_TOKENS, AttentionMetadata, StateRows
from onward_worker.kernels.ops import STRIP, UNIT_EPS, DeltaRule

_ROWS = 16
_RUN = 32
_FASTEST_DECAY = 80.0
"""A smaller factor would be subnormal, and slow."""
assert STRIP == LANES, "a strip's row is one vector"


def sigmoid_gate(x: Tensor, opening: Tensor) -> Tensor:
    out = output(x, x.shape[1])
    launch(_sigmoid_gate, x, x, opening, x.shape[1], out, rows_per_task=_ROWS)
    return out


def _sigmoid_gate(
    task: int, rows: int, x: Pointer, opening: Pointer, width: int, out: Pointer
) -> None:
    end = min((task + 1) * _ROWS, rows) * width
    for i in range(task * _ROWS * width, end, LANES):
        store(out + i, gate(load(x + i, end - i), load(opening + i, end - i)), end - i)


def delta_rule(
    x: Tensor, states: Tensor, rule: DeltaRule, rows: StateRows, metadata: AttentionMetadata
) -> Tensor:
    shape, out = rule.shape, output(x, rule.shape.values)
    bounds = (metadata.cu_seqlens_q, metadata.cu_seqlens_kv)
    places = (x, states, states.stride(0), rows.state_ids, *bounds)
    weights = (rule.convolution, rule.decay_rates, rule.step_bias, rule.gain, rule.eps)
    arguments = (*places, rows.held, rows.settled, *weights, *shape, out)
    launch(_delta_rule, rows.state_ids, *arguments, splits=shape.value_heads)
    sizes = (x.shape[1], shape.ring_start, shape.remembered)
    launch(_remember, x, *places, metadata.batch_id_per_token, *sizes, rows_per_task=_ROWS)
    return out


def _delta_rule(
    task: int,
    _: int,
    x: Pointer,
    states: Pointer,
    state_stride: int,
    state_ids: Pointer,
    starts: Pointer,
    kv_starts: Pointer,
    held: Pointer,
    settled: Pointer,
    convolution: Pointer,
    decay_rates: Pointer,
    step_bias: Pointer,
    gain: Pointer,
    eps: Pointer,
    key_heads: int,
    value_heads: int,
    key_dim: int,
    value_dim: int,
    taps: int,
    out: Pointer,
) -> None:
    """One head of one sequence."""
    sequence, head = divmod(task, value_heads)
    keys, values, columns = key_heads * key_dim, value_heads * value_dim, -(-value_dim // LANES)
    convolved, size = 2 * keys + values, columns * LANES * key_dim
    remembered, record_size = convolved + 2 * value_heads, 2 * key_dim + 2 + columns * LANES
    records, spare = scratch(x, _RUN * record_size), scratch(x, size)
    end = kv_starts[sequence + 1] - kv_starts[sequence]
    token_offset, state = starts[sequence + 1] - end, states + state_ids[sequence] * state_stride
    cached, width = starts[sequence] - token_offset, remembered + values
    inputs = (x + token_offset * width, width, cached, state + value_heads * size, remembered)
    taps_of, key_start = (convolution, convolved, taps), head * key_heads // value_heads * key_dim

    first, matrix = held[sequence], state + head * size
    if first == 0:
        matrix = spare
        for i in range(0, size, LANES):
            store(spare + i, splat(0.0))
    while first < end:
        settles = first < settled[sequence]
        stop = min(first + _RUN, settled[sequence] if settles else end)
        for position in range(first, stop):
            query, token = records + (position - first) * record_size, (inputs, position, taps_of)
            key, rest, row = query + key_dim, query + 2 * key_dim, _inputs_at(inputs, position)
            _scale(query, key_dim, _convolve(token, key_start, key_dim, query) / math.sqrt(key_dim))
            _scale(key, key_dim, _convolve(token, keys + key_start, key_dim, key))
            _convolve(token, 2 * keys + head * value_dim, value_dim, rest + 2)
            step = _softplus(row[convolved + value_heads + head] + step_bias[head])
            rest[0] = math.exp(-min(decay_rates[head] * step, _FASTEST_DECAY))
            rest[1] = 1 / (1 + math.exp(-row[convolved + head]))
        into = state + head * size if settles else spare
        for column in range(0, value_dim, LANES):
            strips = (matrix + column * key_dim, into + column * key_dim)
            _recur(*strips, records, record_size, stop - first, key_dim, column)
        for position in range(max(first, cached), stop):
            answer = records + (position - first) * record_size + 2 * key_dim + 2
            opening = _inputs_at(inputs, position) + remembered + head * value_dim
            result = out + (token_offset + position) * values + head * value_dim
            rms_norm(answer, gain, value_dim, eps[0], answer)
            for i in range(0, value_dim, LANES):
                left = value_dim - i
                store(result + i, load(answer + i) * silu(load(opening + i, left)), left)
        first, matrix = stop, into


def _remember(
    task: int,
    tokens: int,
    x: Pointer,
    states: Pointer,
    state_stride: int,
    state_ids: Pointer,
    starts: Pointer,
    kv_starts: Pointer,
    sequences: Pointer,
    width: int,
    ring_start: int,
    remembered: int,
) -> None:
    for token in task_rows(task, tokens, _ROWS):
        sequence = sequences[token]
        age = starts[sequence + 1] - token
        if age <= RECENT_TOKENS:
            place = (kv_starts[sequence + 1] - kv_starts[sequence] - age) % RECENT_TOKENS
            ring = states + state_ids[sequence] * state_stride + ring_start
            copy(ring + place * remembered, x + token * width, 4 * remembered)


@inline
def _inputs_at(inputs: Any, position: int) -> Pointer:
    new, width, cached, ring, remembered = inputs
    if position < cached:
        return ring + position % RECENT_TOKENS * remembered
    return new + position * width


@subroutine
def _convolve(token: Any, first: int, count: int, out: Pointer) -> Any:
    """Writes whole vectors, so zeros may follow. Returns the factor that makes the length 1."""
    inputs, position, (convolution, convolved, taps) = token
    squares = splat(0.0)
    for i in range(0, count, LANES):
        mixed, at = splat(0.0), first + i
        for age in range(min(taps, position + 1)):
            tap = load(convolution + (taps - 1 - age) * convolved + at, count - i)
            mixed = multiply_add(
                load(_inputs_at(inputs, position - age) + at, count - i), tap, mixed
            )
        mixed = silu(mixed)
        squares = multiply_add(mixed, mixed, squares)
        store(out + i, mixed)
    return 1 / math.sqrt(total(squares) + UNIT_EPS)


@inline
def _scale(row: Pointer, count: int, factor: Any) -> None:
    for i in range(0, count, LANES):
        store(row + i, load(row + i) * factor)


@inline
def _softplus(x: Any) -> Any:
    return max(x, 0.0) + math.log1p(math.exp(-abs(x)))


@subroutine
def _recur(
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
