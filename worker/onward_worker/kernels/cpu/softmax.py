"""A running softmax: turns a span's scores into the weights of its values.

Scores lie as the matmul left them, [pages, rows, 32], and are worked on in place. Each pass takes
several rows, so that one row's reduction overlaps the next row's loop.
"""

from typing import Any, NamedTuple

import numpy as np

from onward_worker.kernels.cpu.cache import MAX_VALUE
from onward_worker.kernels.cpu.compiler import inline
from onward_worker.kernels.cpu.functions import LOG2_E, LOWEST, exp2, maximum, to_int16
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.tile_primitives import ROW_WORDS
from onward_worker.kernels.cpu.vectors import (
    holds_floats,
    lane_ids,
    largest,
    load,
    multiply_add,
    recast,
    splat,
    store,
    to_floats,
    total,
    where,
)

NO_PEAK = LOWEST / 2
"""Above a masked score, so that a row that has seen no key yet gives it no weight."""

_ROWS_PER_PASS = 12
_MAX_WEIGHT = 32767.0
_MAX_WEIGHT_SUM = 0.999 * 2**31 / MAX_VALUE - ROW_WORDS
"""With weights that add up to this, plus rounding, a span's values fit an int32."""


class QueryRows(NamedTuple):
    """Arrays with an entry for each row."""

    query_scale: Pointer
    peak: Pointer
    mass: Pointer
    decay: Pointer
    """The factor on earlier spans' results, now that the peak may have risen."""
    step: Pointer
    """The scale of this span's weights."""


class KeySpan(NamedTuple):
    keys: int
    key_scales: Pointer
    value_scales: Pointer


class Bias(NamedTuple):
    table: Pointer
    """At the entry of the first row's head, for its distance from the span's first key."""
    distances: int
    """For each head. 0 if there is no bias."""
    group: int


@inline
def weigh(
    scores: Pointer,
    count: int,
    rows: QueryRows,
    span: KeySpan,
    visible: Any,
    bias: Bias,
    weights: Pointer,
) -> None:
    """`visible` is (end, group, window): row r sees a window of keys below end + r // group."""
    end, group, window = visible
    work = recast(scores, np.float32)
    for first in range(0, count, _ROWS_PER_PASS):
        some = range(first, min(first + _ROWS_PER_PASS, count))
        for row in some:
            limit = end + np.uint32(row) // np.uint32(group)
            top = _scale(
                scores + row * LANES, count, rows.query_scale[row], span, limit - window, limit
            )
            if bias.distances:
                entries = bias.table + (row % bias.group * bias.distances - row // bias.group)
                top = _add_bias(work + row * LANES, count, entries, span.keys)
            peak = max(rows.peak[row], top)
            rows.decay[row], rows.peak[row] = rows.peak[row] - peak, peak
        store(rows.decay + first, exp2(load(rows.decay + first, len(some))), len(some))
        for row in some:
            mass, step = _exponentiate(work + row * LANES, count, rows.peak[row], span)
            rows.mass[row] = rows.mass[row] * rows.decay[row] + mass
            rows.step[row] = 1 if holds_floats(weights) else step
        for row in some:
            into, inverse = weights + row * ROW_WORDS, np.float32(1) / rows.step[row]
            for i in range(0, span.keys, LANES):
                weight = load(work + row * LANES + i * count)
                if holds_floats(weights):
                    store(into + i, weight)
                else:
                    store(recast(into, np.int16) + i, to_int16(weight, inverse))


@inline
def _scale(scores: Pointer, stride: int, scale: Any, span: KeySpan, low: int, high: int) -> Any:
    """Make the scores real and mask those outside low to high. Returns the largest."""
    top = splat(LOWEST)
    for i in range(0, span.keys, LANES):
        score = to_floats(load(scores + i * stride)) * (load(span.key_scales + i) * scale)
        if i < low or i + LANES > high:
            score = where((low - i <= lane_ids()) & (lane_ids() < high - i), score, LOWEST)
        store(recast(scores, np.float32) + i * stride, score)
        top = maximum(top, score)
    return largest(top)


@inline
def _add_bias(work: Pointer, stride: int, entries: Pointer, keys: int) -> Any:
    """Returns the largest score."""
    top = splat(LOWEST)
    for i in range(0, keys, LANES):
        score = multiply_add(load(entries + i, keys - i), LOG2_E, load(work + i * stride))
        store(work + i * stride, score)
        top = maximum(top, score)
    return largest(top)


@inline
def _exponentiate(work: Pointer, stride: int, peak: Any, span: KeySpan) -> tuple[Any, Any]:
    """Returns the softmax mass, and the finest step to which the weights can be rounded."""
    mass = heaviest = weight_sum = splat(0.0)
    for i in range(0, span.keys, LANES):
        share = exp2(load(work + i * stride) - peak)
        # The scales of masked values may be anything, NaN included.
        weight = where(share > 0.0, share * load(span.value_scales + i), 0.0)
        store(work + i * stride, weight)
        mass, heaviest, weight_sum = mass + share, maximum(heaviest, weight), weight_sum + weight
    least = total(weight_sum) * np.float32(1 / _MAX_WEIGHT_SUM) + np.float32(1e-36)
    return total(mass), max(least, largest(heaviest) * np.float32(1 / _MAX_WEIGHT))
