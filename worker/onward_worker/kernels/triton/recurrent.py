"""The gated delta rule, one token after another, with a strip of a matrix in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from onward_worker.kernels.operands import RECENT_TOKENS, AttentionMetadata, StateRows
from onward_worker.kernels.ops import STRIP, UNIT_EPS, DeltaRule
from onward_worker.kernels.triton.compiler import inline, kernel, program

_RECENT, _STRIP, _UNIT_EPS = map(tl.constexpr, (RECENT_TOKENS, STRIP, UNIT_EPS))
_TILE = tl.constexpr(1024)


def sigmoid_gate(x: Tensor, opening: Tensor) -> Tensor:
    out, (rows, width) = x.new_empty(x.shape), x.shape
    grid = (rows, triton.cdiv(width, _TILE.value))
    _sigmoid_gate[grid](x.contiguous(), opening.contiguous(), out, width)
    return out


@kernel
def _sigmoid_gate(x: tl.tensor, opening: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr) -> None:
    column = tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    live, at = column < WIDTH, program(0) * WIDTH + column
    share = tl.sigmoid(tl.load(opening + at, live).to(tl.float32))
    tl.store(out + at, tl.load(x + at, live).to(tl.float32) * share, live)


def delta_rule(
    x: Tensor, states: Tensor, rule: DeltaRule, rows: StateRows, metadata: AttentionMetadata
) -> Tensor:
    shape, tokens = rule.shape, len(x)
    answers = x.new_empty(tokens, shape.values, dtype=torch.float32)
    out, gates = x.new_empty(answers.shape), (rule.decay_rates, rule.step_bias)
    key_tile, value_tile = map(triton.next_power_of_2, (shape.key_dim, shape.value_dim))
    places = (x, states, rows.state_ids, metadata.cu_seqlens_q, metadata.cu_seqlens_kv)
    sizes = (x.stride(0), states.stride(0), shape.ring_start, shape.remembered)
    grid = (len(rows.state_ids), shape.value_heads, triton.cdiv(shape.value_dim, STRIP))
    operands = (rows.held, rows.settled, rule.convolution, *gates, answers)
    _recur[grid](*places, *operands, *sizes, *shape, key_tile)
    grid = (tokens, triton.cdiv(shape.remembered, _TILE.value), 1)
    _remember[grid](*places, metadata.batch_id_per_token, *sizes)
    head_tile = max(_TILE.value // value_tile, 1)
    heads = (shape.value_heads, shape.value_dim, head_tile, value_tile)
    grid = (tokens, triton.cdiv(shape.value_heads, head_tile), 1)
    _gated_norm[grid](answers, x[:, shape.remembered :], rule.gain, out, rule.eps, sizes[0], *heads)
    return out


@kernel
def _recur(
    x: tl.tensor,
    states: tl.tensor,
    state_ids: tl.tensor,
    starts: tl.tensor,
    kv_starts: tl.tensor,
    held: tl.tensor,
    settled: tl.tensor,
    convolution: tl.tensor,
    decay_rates: tl.tensor,
    step_bias: tl.tensor,
    answers: tl.tensor,
    WIDTH: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    RING_START: tl.constexpr,
    REMEMBERED: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CONVOLVED: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    sequence, head = program(0), tl.program_id(1)
    row, column = tl.arange(0, KEY_TILE), tl.program_id(2) * _STRIP + tl.arange(0, _STRIP)
    rows, columns = row < KEY_DIM, column < VALUE_DIM
    key_at, value_at = head // (HEADS // KEY_HEADS) * KEY_DIM + row, head * VALUE_DIM + column

    end = tl.load(kv_starts + sequence + 1) - tl.load(kv_starts + sequence)
    token_offset = (tl.load(starts + sequence + 1) - end).to(tl.int64)
    cached = tl.load(starts + sequence) - token_offset
    first, last_settled = tl.load(held + sequence), tl.load(settled + sequence) - 1
    state = states + tl.load(state_ids + sequence).to(tl.int64) * STATE_STRIDE
    cells = state + (head * KEY_DIM + row[:, None]) * VALUE_DIM + column[None, :]
    live = rows[:, None] & columns[None, :]
    matrix = tl.load(cells, live & (first > 0), other=0.0)
    rate, bias = tl.load(decay_rates + head), tl.load(step_bias + head)
    inputs = (x + token_offset * WIDTH, WIDTH, cached, state + RING_START, REMEMBERED)

    for position in range(first, end):
        query = _convolve(inputs, position, key_at, rows, convolution, CONVOLVED, TAPS)
        key = _convolve(inputs, position, KEYS + key_at, rows, convolution, CONVOLVED, TAPS)
        value_inputs = 2 * KEYS + value_at
        value = _convolve(inputs, position, value_inputs, columns, convolution, CONVOLVED, TAPS)
        query *= tl.rsqrt((tl.sum(query * query) + _UNIT_EPS) * KEY_DIM)
        key *= tl.rsqrt(tl.sum(key * key) + _UNIT_EPS)
        strength = tl.sigmoid(_read(inputs, position, CONVOLVED + head, True))
        step = _read(inputs, position, CONVOLVED + HEADS + head, True) + bias
        matrix *= tl.exp(-rate * (tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))))
        matrix += key[:, None] * (strength * (value - tl.sum(matrix * key[:, None], 0)))[None, :]
        into = answers + (token_offset + position) * (HEADS * VALUE_DIM) + value_at
        tl.store(into, tl.sum(matrix * query[:, None], 0), columns & (position >= cached))
        if position == last_settled:
            tl.store(cells, matrix, live)


@inline
def _read(inputs: tl.tuple, position: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Zeros before the sequence's start."""
    new, width, cached, ring, remembered = inputs
    position = tl.cast(position, tl.int64)
    in_ring = (position >= 0) & (position < cached)
    old = tl.load(ring + position % _RECENT * remembered + at, in_ring & live, other=0.0)
    fresh = tl.load(new + position * width + at, (position >= cached) & live, 0.0)
    return old + fresh.to(tl.float32)


@inline
def _convolve(
    inputs: tl.tuple,
    position: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    convolution: tl.tensor,
    CONVOLVED: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    mixed = tl.zeros(at.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        weight = tl.load(convolution + tap * CONVOLVED + at, live, other=0.0)
        mixed += weight * _read(inputs, position - (TAPS - 1 - tap), at, live)
    return mixed * tl.sigmoid(mixed)


@kernel
def _remember(
    x: tl.tensor,
    states: tl.tensor,
    state_ids: tl.tensor,
    starts: tl.tensor,
    kv_starts: tl.tensor,
    sequences: tl.tensor,
    WIDTH: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    RING_START: tl.constexpr,
    REMEMBERED: tl.constexpr,
) -> None:
    token, column = program(0), tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    sequence = tl.load(sequences + token)
    age = tl.load(starts + sequence + 1) - token
    if age <= _RECENT:
        position = tl.load(kv_starts + sequence + 1) - tl.load(kv_starts + sequence) - age
        ring = states + tl.load(state_ids + sequence).to(tl.int64) * STATE_STRIDE + RING_START
        inputs = tl.load(x + token * WIDTH + column, column < REMEMBERED).to(tl.float32)
        tl.store(ring + position % _RECENT * REMEMBERED + column, inputs, column < REMEMBERED)


@kernel
def _gated_norm(
    answers: tl.tensor,
    openings: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
) -> None:
    head = tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)[:, None]
    token, column = program(0), tl.arange(0, VALUE_TILE)[None, :]
    live, at = (head < HEADS) & (column < VALUE_DIM), head * VALUE_DIM + column
    answer = tl.load(answers + token * (HEADS * VALUE_DIM) + at, live, other=0.0)
    answer *= tl.rsqrt(tl.sum(answer * answer, 1, keep_dims=True) / VALUE_DIM + eps)
    opening = tl.load(openings + token * WIDTH + at, live).to(tl.float32)
    answer *= tl.load(gain + column, column < VALUE_DIM) * opening * tl.sigmoid(opening)
    tl.store(out + token * (HEADS * VALUE_DIM) + at, answer, live)
