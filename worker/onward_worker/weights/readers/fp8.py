"""FP8 checkpoints. Weights are scaled back as they are read, and activations are not rounded."""

from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor

from onward_protocol.arrays import ceil_div
from onward_protocol.errors import OnwardError
from onward_worker.weights.checkpoint import StoredFormat, StoredTensor

DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
SCALE_ENDINGS = ("_scale_inv", "_scale")
"""After a weight's name. Either is a factor."""

Block = tuple[PositiveInt, PositiveInt]


class _Plain(BaseModel):
    quant_method: Literal["fp8"]
    weight_block_size: Block | None = None

    @property
    def blocks(self) -> list[Block | None]:
        return [self.weight_block_size]


class _Weights(BaseModel):
    type: Literal["float"]
    num_bits: Literal[8]
    strategy: Literal["tensor", "channel", "block"]
    symmetric: Literal[True] = True
    block_structure: Block | None = None


class _Group(BaseModel):
    weights: _Weights


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class _CompressedTensors(BaseModel):
    quant_method: Literal["compressed-tensors"]
    format: Literal["float-quantized", "naive-quantized"]
    config_groups: dict[str, _Group]
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, Any] | None = Field(None, max_length=0)

    @property
    def blocks(self) -> list[Block | None]:
        return [group.weights.block_structure for group in self.config_groups.values()]


Fp8Config = Annotated[_Plain | _CompressedTensors, Field(discriminator="quant_method")]


def decode(tensors: dict[str, StoredTensor], config: Fp8Config) -> dict[str, StoredTensor]:
    def load(name: str, scales: str) -> Tensor:
        weight, factors = tensors[name].load(), tensors[scales].load()
        assert isinstance(weight, Tensor)
        assert isinstance(factors, Tensor)
        return dequantize(name, weight, factors, config)

    return tensors | {
        name: StoredTensor(
            own.shape, partial(load, name, name + ending), StoredFormat("FP8", 8, "fp8")
        )
        for name, own in tensors.items()
        for ending in SCALE_ENDINGS
        if name + ending in tensors and len(own.shape) > 1
    }


def dequantize(name: str, weight: Tensor, scales: Tensor, config: Fp8Config) -> Tensor:
    """There is one scale, or one for each row, or each block, of every matrix in `weight`."""
    *stack, rows, columns = weight.shape
    result = weight.to(torch.float32, copy=True)
    if scales.numel() == 1:
        return result.mul_(scales.float().view(()))
    for height, width in [*filter(None, config.blocks), (1, columns), (rows, columns)]:
        if scales.shape == (*stack, ceil_div(rows, height), ceil_div(columns, width)):
            by_row = scales.float().repeat_interleave(height, -2)[..., :rows, :]
            for index, first in enumerate(range(0, columns, width)):
                result[..., first : first + width] *= by_row[..., index, None]
            return result
    raise OnwardError(
        f"the scales of {name} have shape {tuple(scales.shape)}, which fits neither its rows nor "
        "the blocks in quantization_config"
    )
