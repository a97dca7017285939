"""Quantizes floats for `--quantization`, in plain torch on the device."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from onward_worker.kernels.quantized import GroupValues, QuantizedMatrix
from onward_worker.kernels.triton.fp8 import E4M3

_PIECE = 1 << 24
_K_QUANT_BLOCK = 256
_STRETCHES = (1.0, 0.91, 0.94, 0.97, 1.015, 1.03, 1.06, 1.09)
"""Of the step that just reaches a group's largest weight. Each group takes the best."""


def to_integers(matrix: Tensor, bits: int) -> QuantizedMatrix:
    """With a bfloat16 scale for each group, in about the bytes of a Q8_0 or Q4_K_M file."""
    inputs = matrix.shape[-1]
    if bits < 8 and inputs % _K_QUANT_BLOCK:  # Q4_K_M gives such rows more bits too.
        bits = 8 if bits >= 6 else bits + 1
    group = 16 if bits == 8 else 64
    codes, scales = _by_pieces(functools.partial(_round_groups, bits=bits, group=group), matrix)
    return QuantizedMatrix(codes, bits, GroupValues(scales, group))


def _round_groups(rows: Tensor, bits: int, group: int) -> tuple[Tensor, Tensor]:
    inputs, least = rows.shape[1], -(1 << (bits - 1))
    groups = functional.pad(rows, (0, -inputs % group)).view(len(rows), -1, group)

    def codes(scales: Tensor) -> Tensor:
        return (groups / scales).nan_to_num_(0).round_().clamp_(least, ~least)

    # The scale's sign sends the largest weight to the side that has one more level.
    usual = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / least
    tried = torch.stack([(usual * stretch).bfloat16() for stretch in _STRETCHES])
    errors = torch.stack([(codes(own) * own - groups).norm(dim=2, keepdim=True) for own in tried])
    best = tried.gather(0, errors.argmin(0, keepdim=True))[0]
    return codes(best).flatten(1)[:, :inputs].to(torch.int8), best[:, :, 0]


def to_fp8(matrix: Tensor) -> QuantizedMatrix:
    """With a scale for each row."""
    codes, scales = _by_pieces(_round_rows, matrix)
    return QuantizedMatrix(codes.view(E4M3), 8, GroupValues(scales, matrix.shape[-1]))


def _round_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True) / torch.finfo(E4M3).max
    return (rows / scales).nan_to_num_(0, 0, 0).to(E4M3).view(torch.int8), scales


def pieces(matrix: Tensor) -> Sequence[Tensor]:
    """Of whole rows, and small enough that a few float32 copies take little memory."""
    return torch.split(matrix.flatten(0, -2), max(_PIECE // matrix.shape[-1], 1))


def _by_pieces(round_rows: Callable[[Tensor], Sequence[Tensor]], matrix: Tensor) -> list[Tensor]:
    results = zip(*(round_rows(piece.float()) for piece in pieces(matrix)), strict=True)
    return [torch.cat(parts).view(*matrix.shape[:-1], -1) for parts in results]
