"""GPTQ's layout: words packed down the inputs, and a zero point and a scale for each group."""

from collections.abc import Iterable
from typing import Literal

import torch
from pydantic import AliasChoices, AliasPath, BaseModel, Field, PositiveInt
from torch import Tensor

from onward_protocol.arrays import ceil_div
from onward_protocol.errors import OnwardError
from onward_worker.kernels.quantized import QuantizedMatrix
from onward_worker.weights.checkpoint import StoredTensor
from onward_worker.weights.readers.bit_fields import centre, unpack
from onward_worker.weights.readers.pool import Decoded, QuantizationMethod, TensorPool, misshapen
from onward_worker.weights.readers.scales import (
    WIDE_FLOATS,
    Block,
    ScaleGrid,
    with_act_order,
    with_zero_points,
)

_BITS = (2, 3, 4, 8)

_Version = Literal["gptq", "gptq_v2"]


class GroupSize(BaseModel):
    group_size: PositiveInt | Literal[-1] = -1


class GroupedMethod(GroupSize, QuantizationMethod):
    """What GPTQ, AWQ and AutoRound share, as GPTQModel and AutoRound can write each."""

    dynamic: dict[str, GroupSize] | None = None
    """Settings for some modules. The others that it may have show in the tensors."""
    adapter: None = None

    @property
    def blocks(self) -> list[Block]:
        return blocks_of([self, *(self.dynamic or {}).values()])


class GptqMethod(GroupedMethod):
    bits: Literal[2, 3, 4, 8]
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = Field(
        False, validation_alias=AliasChoices("static_groups", AliasPath("meta", "static_groups"))
    )
    checkpoint_format: _Version | None = None
    format: _Version | None = None
    is_marlin_format: Literal[False] = False
    pack_dtype: Literal["int32"] = "int32"

    def decode(self, pool: TensorPool) -> Decoded:
        is_version_1 = (self.checkpoint_format or self.format) != "gptq_v2"
        reorders = self.desc_act and not self.static_groups
        settings = (self.bits, self.blocks, is_version_1, self.sym, reorders)
        for module in pool.stems(".qweight"):
            yield f"{module}.weight", read_gptq(pool, module, *settings)


def blocks_of(settings: Iterable[GroupSize]) -> list[Block]:
    return [(1, size) for size in {own.group_size for own in settings} if size > 0]


def read_gptq(
    pool: TensorPool,
    module: str,
    usual_bits: int,
    blocks: Iterable[Block],
    is_version_1: bool,
    symmetric: bool,
    reorders: bool = False,
) -> StoredTensor:
    words = pool.take(f"{module}.qweight", [torch.int32])
    scales = pool.take(f"{module}.scales", WIDE_FLOATS)
    if len(words.shape) != 2 or scales.shape[1:] != words.shape[1:]:
        raise misshapen(words)
    (depth, outputs), groups = words.shape, scales.shape[0]
    # With few outputs, several numbers of bits give one shape. Then the last prevails.
    bits_by_shape: dict[tuple[int, ...], int] = {
        (groups, ceil_div(outputs * n, 32)): n for n in (*_BITS, usual_bits)
    }
    zeros = pool.take(f"{module}.qzeros", [torch.int32], *bits_by_shape)
    bits = bits_by_shape[zeros.shape]
    shape = (outputs, depth * 32 // bits)
    grid = ScaleGrid.fit(module, shape, (outputs, groups), blocks)
    reorders = reorders and groups > 1
    read_g_idx = pool.take if reorders else pool.find
    g_idx = read_g_idx(f"{module}.g_idx", (torch.int32, torch.int64), shape[1:])

    def load() -> QuantizedMatrix:
        points = centre(_unpack_zeros(zeros.load(), bits, outputs, is_version_1), bits)
        if symmetric and points[0, 0].abs() == 1 and (points == points[0, 0]).all():
            raise OnwardError(
                f"every zero point in {zeros.name} is off by one: quantization_config gives the "
                "wrong one of the formats gptq and gptq_v2"
            )
        codes = centre(unpack(words.load().t(), bits, shape[1]), bits)
        matrix = QuantizedMatrix(codes, bits, grid.by_row(scales.load().t()))
        matrix = with_zero_points(matrix, points.t().contiguous(), symmetric)
        return with_act_order(matrix, g_idx, reorders) if g_idx else matrix

    return StoredTensor(shape, load, grid.format(f"GPTQ{bits}", bits, scales))


def _unpack_zeros(words: Tensor, bits: int, outputs: int, is_version_1: bool) -> Tensor:
    """Version 1 stores each less one. A 0 borrows from the next field, unless they have 3 bits."""
    if not is_version_1:
        return unpack(words, bits, outputs)
    if bits == 3:
        return (unpack(words, bits, outputs) + 1) % 8
    ones = sum(1 << shift for shift in range(0, 32, bits))
    return unpack(words + ones, bits, outputs)
