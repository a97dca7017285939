"""The gated delta rule, one token after another, so that chunks and batches change no result."""

import math

from torch import Tensor

from onward_worker.kernels.cpu.delta import convolve, inputs_at, recur, scale, softplus
from onward_worker.kernels.cpu.functions import gate, silu
from onward_worker.kernels.cpu.launching import launch, output, task_rows
from onward_worker.kernels.cpu.norms import rms_norm
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.vectors import copy, load, scratch, splat, store
from onward_worker.kernels.operands import RECENT_TOKENS, AttentionMetadata, StateRows
from onward_worker.kernels.ops import DeltaRule

_ROWS = 16
_RUN = 32
_FASTEST_DECAY = 80.0
"""A smaller factor would be subnormal, and slow."""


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
            key, rest, row = query + key_dim, query + 2 * key_dim, inputs_at(inputs, position)
            scale(query, key_dim, convolve(token, key_start, key_dim, query) / math.sqrt(key_dim))
            scale(key, key_dim, convolve(token, keys + key_start, key_dim, key))
            convolve(token, 2 * keys + head * value_dim, value_dim, rest + 2)
            step = softplus(row[convolved + value_heads + head] + step_bias[head])
            rest[0] = math.exp(-min(decay_rates[head] * step, _FASTEST_DECAY))
            rest[1] = 1 / (1 + math.exp(-row[convolved + head]))
        into = state + head * size if settles else spare
        for column in range(0, value_dim, LANES):
            strips = (matrix + column * key_dim, into + column * key_dim)
            recur(*strips, records, record_size, stop - first, key_dim, column)
        for position in range(max(first, cached), stop):
            answer = records + (position - first) * record_size + 2 * key_dim + 2
            opening = inputs_at(inputs, position) + remembered + head * value_dim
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
