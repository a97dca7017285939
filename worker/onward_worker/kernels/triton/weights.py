"""Packs quantized weights as `dequantize` reads them."""

import math
import struct
from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from onward_worker.kernels import ops
from onward_worker.kernels.operands import Activation, Weight
from onward_worker.kernels.quantized import E2M1_LEVELS, GroupValues, QuantizedMatrix
from onward_worker.kernels.triton import fp8, rounding

_ALIGNMENT = 32
"""Columns, so that each row of codes starts where a 16-byte load can."""
_MIN_RUN, _MAX_RUN = 8, 1024
"""With shorter runs, a tile's scales might not fit in shared memory."""
_FP8_EXPONENTS = {
    torch.float8_e4m3fn: (4, 7),
    torch.float8_e4m3fnuz: (4, 8),
    torch.float8_e5m2: (5, 15),
    torch.float8_e5m2fnuz: (5, 16),
}
_E2M1_EXPONENT = (2, 0)
"""With a bias that doubles them, as their levels are."""


class PackedTensors(NamedTuple):
    words: Tensor
    """[..., outputs, words], int32: four or eight bits of each code, the first one lowest."""
    high_bits: Tensor | None
    """For codes of 5 or 6 bits: the rest of those in each word, in one or two bytes."""
    scales: Tensor
    """[..., groups, outputs], as are the others, so that a tile's values lie side by side."""
    scale_factors: Tensor | None
    offsets: Tensor | None
    offset_factors: Tensor | None


class PackedLayout(NamedTuple):
    """What a kernel is compiled for."""

    outputs: int
    inputs: int
    words: int
    bits: int
    zero: int
    """Codes and levels are stored unsigned, with this added."""
    levels: tuple[int, ...] | None
    """Four to an int32."""
    floats: tuple[int, int] | None
    """If the codes are small floats: the bits of their exponent, and its bias."""
    group_sizes: tuple[int, ...]
    """Of the scales and of the three tensors after them."""
    run: int
    """The largest power of two of columns that no group ends within."""


@dataclass(frozen=True)
class QuantizedWeight(Weight):
    """`matrix` is the `words` of its `tensors`."""

    is_as_stored: ClassVar[bool] = True

    dtype: torch.dtype
    tensors: PackedTensors
    layout: PackedLayout
    order: Tensor | None
    fits_scaled_mm: bool

    @property
    def format(self) -> Hashable:
        tensors = (*self.tensors, self.order)
        return self.layout, *(None if tensor is None else tensor.dtype for tensor in tensors)


class RoundedWeight(QuantizedWeight):
    """Made from floats, for `--quantization`."""

    is_as_stored: ClassVar[bool] = False


def pack_weight(
    matrix: Tensor,
    bias: Tensor | None,
    gated: bool,
    dtype: torch.dtype,
    bits: int | None = None,
    activation: Activation = Activation.NONE,
    input_sizes: Tensor | None = None,
) -> Weight:
    if bits is None:
        return ops.pack_weight.portable(matrix, bias, gated, dtype, activation=activation)
    return _pack(RoundedWeight, rounding.to_integers(matrix, bits), bias, gated, dtype, activation)


def pack_fp8(
    matrix: Tensor,
    bias: Tensor | None,
    gated: bool,
    dtype: torch.dtype,
    activation: Activation = Activation.NONE,
) -> Weight:
    return _pack(RoundedWeight, rounding.to_fp8(matrix), bias, gated, dtype, activation)


def pack_quantized(
    matrix: QuantizedMatrix,
    bias: Tensor | None,
    gated: bool,
    dtype: torch.dtype,
    activation: Activation = Activation.NONE,
) -> Weight | None:
    if _run_of(matrix) < _MIN_RUN:
        return None
    if matrix.codes.is_floating_point() and not all(
        part.half().isfinite().all() for part in rounding.pieces(matrix.codes)
    ):
        return None  # `dequantize` would make a number of a NaN, and so hide the damage.
    return _pack(QuantizedWeight, matrix, bias, gated, dtype, activation)


def _pack(
    kind: type[QuantizedWeight],
    matrix: QuantizedMatrix,
    bias: Tensor | None,
    gated: bool,
    dtype: torch.dtype,
    activation: Activation,
) -> QuantizedWeight:
    if fits_scaled_mm := fp8.fits_scaled_mm(matrix, dtype):
        matrix = fp8.with_float32_scales(matrix)
    tensors, layout = _pack_codes(matrix)
    order = None if matrix.order is None else matrix.order.contiguous().clone()
    own = (dtype, tensors, layout, order, fits_scaled_mm)
    bias = None if bias is None else bias.to(dtype)
    return kind(tensors.words, bias, gated, *own, activation=activation)


def _pack_codes(matrix: QuantizedMatrix) -> tuple[PackedTensors, PackedLayout]:
    *_, outputs, inputs = matrix.shape
    bits = 8 if matrix.bits > 6 else max(matrix.bits, 4)
    floats = _FP8_EXPONENTS.get(matrix.codes.dtype)
    zero = 1 << (bits - 1) if matrix.signed and not floats else 0
    codes = functional.pad(matrix.codes.view(torch.uint8) + zero, (0, -inputs % _ALIGNMENT))
    words = (codes if bits == 8 else _squeeze(codes & 15, 4)).contiguous().view(torch.int32)
    high_bits = None
    if bits in (5, 6):
        high_bits = _squeeze(codes >> 4, bits - 4).view(torch.int8 if bits == 5 else torch.int16)
    levels = None
    if matrix.levels == E2M1_LEVELS:  # Quicker than a lookup.
        floats = _E2M1_EXPONENT
    elif matrix.levels:
        zero, levels = 128, struct.unpack("<4i", bytes(level + 128 for level in matrix.levels))

    grouped, run = _grouped(matrix), _run_of(matrix)
    sizes = tuple(min(own.size, inputs) if own else inputs for own in grouped)
    scales, *others = (
        own.values.mT.clone(memory_format=torch.contiguous_format) if own else None
        for own in grouped
    )
    assert scales is not None
    layout = PackedLayout(outputs, inputs, words.shape[-1], bits, zero, levels, floats, sizes, run)
    return PackedTensors(words, high_bits, scales, *others), layout


def _grouped(matrix: QuantizedMatrix) -> tuple[GroupValues | None, ...]:
    return matrix.scales, matrix.scale_factors, matrix.offsets, matrix.offset_factors


def _run_of(matrix: QuantizedMatrix) -> int:
    sizes = (own.size for own in _grouped(matrix) if own and own.size < matrix.shape[-1])
    return math.gcd(_MAX_RUN, *sizes)


def _squeeze(codes: Tensor, bits: int) -> Tensor:
    """Several to a byte."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
    fields = torch.unflatten(codes, -1, (-1, len(shifts))) << shifts
    return fields.sum(-1, dtype=torch.uint8).contiguous()


def replace_expert(stack: Weight, index: int, incoming: Weight) -> None:
    for whole, one in zip(_tensors_of(stack), _tensors_of(incoming), strict=True):
        whole[index] = one[0]


def _tensors_of(weight: Weight) -> list[Tensor]:
    if not isinstance(weight, QuantizedWeight):
        return [weight.matrix]
    return [tensor for tensor in (*weight.tensors, weight.order) if tensor is not None]
