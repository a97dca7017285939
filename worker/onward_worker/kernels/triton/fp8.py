"""FP8 weights with a scale for each row, on cards that multiply in FP8."""

import functools
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from onward_worker.kernels.quantized import QuantizedMatrix
from onward_worker.kernels.triton.compiler import kernel, program

E4M3 = torch.float8_e4m3fn
_LARGEST = tl.constexpr(torch.finfo(E4M3).max)
_SIDE = 32
"""torch needs multiples of 16, and the rows of codes are padded to multiples of this."""


def fits_scaled_mm(matrix: QuantizedMatrix, dtype: torch.dtype) -> bool:
    if matrix.codes.dtype != E4M3 or len(matrix.shape) > 2 or matrix.offsets:
        return False
    outputs, inputs = matrix.shape
    is_by_row = all(own.size >= inputs for own in (matrix.scales, matrix.scale_factors) if own)
    is_aligned = outputs % 16 == 0 and inputs % _SIDE == 0
    return is_by_row and is_aligned and has_scaled_mm(matrix.codes.device, dtype)


@functools.cache
def has_scaled_mm(device: torch.device, dtype: torch.dtype) -> bool:
    """It depends on the card, the type, and the versions of torch and its BLAS, so this tries."""
    codes = torch.zeros(_SIDE, _SIDE, device=device).to(E4M3)
    scales = torch.ones(_SIDE, 1, device=device)
    bias = torch.zeros(_SIDE, dtype=dtype, device=device)
    try:
        torch._scaled_mm(codes, codes.T, scales, scales.view(1, -1), bias, out_dtype=dtype)
    except (RuntimeError, ValueError):
        return False
    return True


def with_float32_scales(matrix: QuantizedMatrix) -> QuantizedMatrix:
    scales = (plain := matrix.without_factors()).scales
    return replace(plain, scales=replace(scales, values=scales.values.float()))


def scaled_mm(x: Tensor, words: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """Each row of `x` is rounded to FP8 first, with a scale of its own."""
    codes, x_scales = round_rows(x)
    operands = (codes, words.view(E4M3).T, x_scales, scales.view(1, -1), bias)
    return torch._scaled_mm(*operands, out_dtype=x.dtype)


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    codes = x.new_empty(rows, width, dtype=torch.uint8)
    scales, tile = x.new_empty(rows, 1, dtype=torch.float32), triton.next_power_of_2(width)
    _round_rows[(rows,)](x, codes, scales, width, tile, num_warps=8 if tile > 2048 else 4)
    return codes.view(E4M3), scales


@kernel
def _round_rows(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    """In plain arithmetic, which every target compiles and the interpreter rounds correctly."""
    column = tl.arange(0, TILE)
    live, at = column < WIDTH, program(0) * WIDTH + column
    values = tl.load(x + at, live, other=0.0).to(tl.float32)
    sizes = tl.where(values == values, tl.abs(values), float("inf"))  # A maximum would drop NaN.
    scale = tl.maximum(tl.max(sizes), 1e-20) / _LARGEST
    sizes *= 1 / scale
    # Adding 2**20 times a number's power of two leaves it three bits of fraction.
    power = tl.maximum(sizes, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000
    large = power.to(tl.float32, bitcast=True) * 2.0**20
    half = ((sizes + large - large) / 2.0**8).to(tl.float16).to(tl.int16, bitcast=True)
    tl.store(codes + at, half >> 7 & 0x7F | tl.where(values < 0, 0x80, 0), live)
    tl.store(scales + program(0), scale)
