"""AWQ's GEMM layout: eight outputs to a word, interleaved."""

from collections.abc import Iterable
from typing import Annotated, Literal

import torch
from pydantic import BeforeValidator
from torch import Tensor

from onward_worker.kernels.quantized import QuantizedMatrix
from onward_worker.weights.checkpoint import StoredTensor
from onward_worker.weights.readers.bit_fields import centre
from onward_worker.weights.readers.gptq import GroupedMethod
from onward_worker.weights.readers.pool import Decoded, TensorPool, misshapen
from onward_worker.weights.readers.scales import (
    WIDE_FLOATS,
    Block,
    ScaleGrid,
    with_input_factors,
    with_zero_points,
)

_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)
"""Of a word's fields, from the lowest up."""
_DOWN_PROJECTIONS = ("c_proj", "dense_4h_to_h", "down_proj", "fc_out")

_Gemm = Annotated[Literal["gemm"], BeforeValidator(lambda name: str(name).lower())]


class AwqMethod(GroupedMethod):
    bits: Literal[4] = 4
    zero_point: bool = True
    version: _Gemm = "gemm"
    format: _Gemm = "gemm"
    checkpoint_format: _Gemm = "gemm"

    def decode(self, pool: TensorPool) -> Decoded:
        for module in pool.stems(".qweight"):
            stored = read_awq(pool, module, self.blocks, not self.zero_point)
            yield f"{module}.weight", _after_activation(pool, module, stored)


def _after_activation(pool: TensorPool, module: str, stored: StoredTensor) -> StoredTensor:
    """In an MLP that has no gate to fold its scales into, AWQ divides the activation by them."""
    mlp, _, layer = module.rpartition(".")
    if layer not in _DOWN_PROJECTIONS:
        return stored
    scales = pool.find(f"{mlp}.act.scales", WIDE_FLOATS, stored.shape[-1:])
    return with_input_factors(stored, lambda: 1 / scales.load().float()) if scales else stored


def read_awq(
    pool: TensorPool, module: str, blocks: Iterable[Block], symmetric: bool
) -> StoredTensor:
    words = pool.take(f"{module}.qweight", [torch.int32])
    scales = pool.take(f"{module}.scales", WIDE_FLOATS)
    if len(words.shape) != 2 or scales.shape[1:] != (8 * words.shape[1],):
        raise misshapen(words)
    zeros = pool.take(f"{module}.qzeros", [torch.int32], (scales.shape[0], words.shape[1]))
    shape = (scales.shape[1], words.shape[0])
    grid = ScaleGrid.fit(module, shape, scales.shape[::-1], blocks)

    def load() -> QuantizedMatrix:
        matrix = QuantizedMatrix(_by_output(words.load()), 4, grid.by_row(scales.load().t()))
        return with_zero_points(matrix, _by_output(zeros.load()), symmetric)

    return StoredTensor(shape, load, grid.format("AWQ", 4, scales))


def _by_output(words: Tensor) -> Tensor:
    """Words are transposed eight times as fast as their fields would be."""
    words = words.t().clone(memory_format=torch.contiguous_format)
    fields = torch.empty(len(words), 8, words.shape[1], dtype=torch.uint8)
    for output in _OUTPUTS:
        fields[:, output] = words  # Its lowest byte.
        words >>= 4
    return centre(fields.bitwise_and_(15).flatten(0, 1), 4)
