"""Packs a `QuantizedMatrix` into panels of 32 outputs, and keeps every value exactly."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from onward_protocol.arrays import ceil_div
from onward_worker.kernels.cpu import memory
from onward_worker.kernels.cpu.code_primitives import (
    UNIT_INPUTS,
    VALUE_TYPES,
    CodeLayout,
    group_scales,
    layout_sizes,
    unpack_codes,
)
from onward_worker.kernels.cpu.compiler import inline
from onward_worker.kernels.cpu.isa import CONVERTS_FLOAT16, ISA
from onward_worker.kernels.cpu.launching import Constant, launch, output
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.tile_primitives import UNIT
from onward_worker.kernels.cpu.vectors import recast, scratch, store
from onward_worker.kernels.cpu.weights import pack_bias, squeeze
from onward_worker.kernels.operands import Activation, ScaledWeight, Weight
from onward_worker.kernels.quantized import GroupValues, QuantizedMatrix

MAX_SPAN = 256
_MAX_GROUP = 128
"""The products of that many int8 and int16 add up within an int32."""
_SAMPLED_COLUMNS = 64


@dataclass(frozen=True)
class CodedWeight(ScaledWeight):
    """`matrix` is [panels, words], with panels in the same order as a `PackedWeight`'s."""

    is_as_stored = True

    layout: int
    levels: Tensor
    order: Tensor | None
    """[matrices, inputs]: the input that each column reads."""

    @property
    def padded_inputs(self) -> int:
        span = CodeLayout.of(self.layout).span
        return ceil_div(self.inputs, span) * span

    @property
    def format(self) -> Hashable:
        return super().format, self.layout, self.order is None, tuple(self.levels.tolist())

    @property
    def input_order(self) -> tuple[Tensor, bool]:
        """As a kernel's arguments."""
        return (self.levels, False) if self.order is None else (self.order, True)


def pack_quantized(
    matrix: QuantizedMatrix,
    bias: Tensor | None,
    gated: bool,
    dtype: torch.dtype,
    activation: Activation = Activation.NONE,
) -> Weight | None:
    if matrix.codes.is_floating_point():  # FP8 spans more than 16-bit integers do.
        return None
    matrix = matrix.as_stack() if ISA.byte_shuffle else matrix.as_stack().without_levels()
    if _run(matrix, MAX_SPAN, matrix.scale_factors, matrix.offset_factors) < UNIT_INPUTS:
        matrix = matrix.without_factors()
    if (layout := _choose_layout(matrix)) is None:
        return None
    (count, height, width), parts = matrix.shape, 1 + gated
    outputs, spans, (*_, header, size) = (
        height // parts,
        ceil_div(width, layout.span),
        layout.sections,
    )
    # A last panel is filled up by repeating the last output.
    lanes = torch.arange(ceil_div(outputs, LANES) * LANES).clamp(max=outputs - 1).view(-1, 1, LANES)
    rows = (torch.arange(count * parts).view(count, 1, parts, 1) * outputs + lanes).view(-1, LANES)
    packed = memory.permanent((len(rows), spans * size // 4), torch.int32)
    _pack_scales(matrix, layout, rows, packed.view(torch.uint8).view(len(rows), spans, size))
    shape = (width, layout.bits, layout.span, spans, header // 4, size // 4)
    launch(_pack_codes, packed, matrix.codes.contiguous(), rows, *shape, packed)

    scales, biases = memory.permanent((2, len(rows), LANES), torch.float32)
    pack_bias(bias, parts, biases)
    input_scales, row_sizes = (memory.permanent((count, n), torch.float32) for n in (width, height))
    sample = replace(matrix, order=None).narrow(-1, 0, min(width, _SAMPLED_COLUMNS)).dequantize()
    row_sizes[:] = sample.square_().mean(-1).sqrt()
    levels = torch.tensor(matrix.levels or [0] * 16, dtype=torch.int8).view(torch.int32)
    order = None if matrix.order is None else matrix.order.contiguous().clone()
    sizes = (width, outputs, input_scales.fill_(1), scales.fill_(1), row_sizes)
    return CodedWeight(
        packed, biases, gated, *sizes, int(layout), levels, order, activation=activation
    )


def _run(matrix: QuantizedMatrix, longest: int, *grouped: GroupValues | None) -> int:
    """The longest run of columns over which none of the values changes."""
    width = matrix.shape[-1]
    whole = ceil_div(width, UNIT_INPUTS) * UNIT_INPUTS
    return math.gcd(longest, *(own.size if own.size < width else whole for own in grouped if own))


def _choose_layout(matrix: QuantizedMatrix) -> CodeLayout | None:
    factors = [own for own in (matrix.scale_factors, matrix.offset_factors) if own]
    span = _run(matrix, MAX_SPAN, *factors)
    group = _run(matrix, min(span, _MAX_GROUP), matrix.scales, matrix.offsets)
    if group < UNIT_INPUTS // 2:
        return None
    types = [own and own.values.dtype for own in (matrix.scales, matrix.offsets)]
    if not CONVERTS_FLOAT16:
        types = [torch.float32 if dtype == torch.float16 else dtype for dtype in types]
    codes = (matrix.bits, matrix.signed, matrix.levels is not None)
    span = span if factors else max(group, UNIT_INPUTS)
    return CodeLayout(*codes, group, span, bool(factors), *map(VALUE_TYPES.index, types))


def _pack_scales(matrix: QuantizedMatrix, layout: CodeLayout, rows: Tensor, out: Tensor) -> None:
    """`out` is bytes, as [panels, spans, size]."""
    (panels, spans, _), width = out.shape, matrix.shape[-1]

    def place(own: GroupValues, size: int, dtype: torch.dtype | None, first: int) -> None:
        values = own.regroup(size, width).values.flatten(0, 1)[rows].to(dtype)
        values = functional.pad(values, (0, spans * layout.span // size - values.shape[-1]))
        octets = values.mT.reshape(panels, spans, -1).contiguous().view(torch.uint8)
        out[..., first : first + octets.shape[-1]] = octets

    ones = GroupValues(torch.ones(*matrix.shape[:-1], 1), width)
    offset_factors, scales, offsets, *_ = layout.sections
    place(matrix.scales, layout.group, VALUE_TYPES[layout.scale_type], scales)
    if layout.has_factors:
        place(matrix.scale_factors or ones, layout.span, torch.float32, 0)
    if matrix.offsets:
        place(matrix.offsets, layout.group, VALUE_TYPES[layout.offset_type], offsets)
        if layout.has_factors:
            place(matrix.offset_factors or ones, layout.span, torch.float32, offset_factors)


def _pack_codes(
    panel: int,
    _: int,
    codes: Pointer,
    rows: Pointer,
    width: int,
    bits: int,
    span: int,
    spans: int,
    header_words: int,
    span_words: int,
    packed: Pointer,
) -> None:
    unit = scratch(packed, UNIT * LANES)
    for first in range(0, width, UNIT_INPUTS):
        for lane in range(LANES):
            source, halves = (
                codes + rows[panel * LANES + lane] * width,
                recast(unit + lane, np.int16),
            )
            if first + UNIT_INPUTS <= width:
                for i in range(UNIT_INPUTS):
                    halves[_half(i)] = source[first + i]
            else:
                for i in range(UNIT_INPUTS):
                    halves[_half(i)] = source[first + i] if first + i < width else 0
        stored = packed + (panel * spans + first // span) * span_words + header_words
        squeeze(unit, bits, stored + first % span // UNIT_INPUTS * bits * LANES)


@inline
def _half(index: int) -> int:
    """Where in an unpacked unit a lane has the weight for an input, in halves of words."""
    return index // 2 * 2 * LANES + index % 2


def embed_codes(table: CodedWeight, token_ids: Tensor, scale: float) -> Tensor:
    out = output(token_ids, table.inputs)
    panels = (table.matrix, table.matrix.stride(0), Constant(table.layout), table.levels)
    launch(_embed_codes, out, *panels, *table.input_order, table.inputs, token_ids, scale, out)
    return out


def _embed_codes(
    row: int,
    _: int,
    matrix: Pointer,
    panel_stride: int,
    layout: int,
    levels: Pointer,
    order: Pointer,
    has_order: int,
    width: int,
    token_ids: Pointer,
    factor: Pointer,
    out: Pointer,
) -> None:
    group, span, span_bytes = layout_sizes(layout)
    panel, lane = divmod(token_ids[row], LANES)
    unit, scales = scratch(matrix, UNIT * LANES), scratch(out, 2 * LANES)
    for i in range(width):
        stored = recast(matrix + panel * panel_stride, np.uint8) + i // span * span_bytes
        if i % UNIT_INPUTS == 0:
            unpack_codes(unit, stored, i % span // UNIT_INPUTS, levels, layout)
        if i % group == 0:
            scale, offset = group_scales(stored, i % span // group, layout)
            store(scales, scale)
            store(scales + LANES, offset)
        level = np.float32(recast(unit + lane, np.int16)[_half(i % UNIT_INPUTS)])
        weight = level * scales[lane] + scales[LANES + lane]
        out[row * width + (order[i] if has_order else i)] = weight * factor[0]
