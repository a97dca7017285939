"""Checkpoints from llm-compressor. Each weight's own tensors tell which group it is in."""

from collections.abc import Callable
from typing import Literal, Self

import torch
from pydantic import BaseModel, Field, PositiveInt, model_validator
from torch import Tensor

from onward_protocol.arrays import ceil_div
from onward_protocol.errors import OnwardError
from onward_worker.kernels.quantized import QuantizedMatrix
from onward_worker.weights.checkpoint import Shape, StoredTensor
from onward_worker.weights.readers.bit_fields import centre, unpack
from onward_worker.weights.readers.fp4 import read_fp4
from onward_worker.weights.readers.fp8 import FP8, read_bytes
from onward_worker.weights.readers.pool import Decoded, QuantizationMethod, TensorPool, misshapen
from onward_worker.weights.readers.scales import (
    E8M0,
    WIDE_FLOATS,
    Block,
    ScaleGrid,
    with_act_order,
    with_zero_points,
)
from onward_worker.weights.readers.tensor_files import FileTensor

_INDICES = (torch.int32, torch.int64)

_Layout = Literal[
    "dense",
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
]


class _Weights(BaseModel):
    type: Literal["int", "float"] = "int"
    num_bits: int = Field(8, ge=2, le=8)
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block", None] = None
    symmetric: bool = True
    group_size: PositiveInt | Literal[-1] | None = None
    block_structure: Block | None = None
    actorder: str | bool | None = None

    @model_validator(mode="after")
    def _check_floats(self) -> Self:
        if self.type == "float" and not (self.symmetric and self.num_bits in (4, 8)):
            raise ValueError("floats must be symmetric, and have 4 or 8 bits")
        return self

    @property
    def block(self) -> Block | None:
        if self.group_size and self.group_size > 0:
            return 1, self.group_size
        return self.block_structure


class _Group(BaseModel):
    weights: _Weights | None = None
    format: _Layout | None = None


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class _ExpertSparsity(BaseModel):
    method: Literal["prune"]
    """What is left is an ordinary model with fewer experts."""


class CompressedTensorsMethod(QuantizationMethod):
    format: _Layout = "dense"
    config_groups: dict[str, _Group] = Field(default_factory=dict)
    sparsity_config: _Sparsity | None = None
    moe_sparsity_config: _ExpertSparsity | None = None

    @model_validator(mode="after")
    def _check_dense(self) -> Self:
        """A checkpoint that only is sparse, or has scales for the KV cache, is dense too."""
        if self.format == "dense" and any(group.weights for group in self.config_groups.values()):
            raise ValueError("its format is dense: save it again with save_compressed=True")
        return self

    def decode(self, pool: TensorPool) -> Decoded:
        for name in pool.stems("_packed"):
            words = pool.take(f"{name}_packed", (torch.int32, torch.uint8))
            if words.dtype == torch.uint8:
                yield name, read_packed_fp4(pool, words, name)
            else:
                yield name, self._read_words(pool, name, words)
        for name in (matrix.name for matrix in pool.matrices()):
            if f"{name}_scale" in pool:
                codes = pool.take(name, (*FP8, torch.int8))
                read = self._read_int8 if codes.dtype == torch.int8 else self._read_fp8
                yield name, read(pool, codes)

    def _schemes(self, kind: str, name: str) -> list[_Weights]:
        given = (group.weights for group in self.config_groups.values())
        if not (schemes := [own for own in given if own and own.type == kind]):
            raise OnwardError(f"{name} is of type {kind}, which no group in quantization_config is")
        return schemes

    def _read_fp8(self, pool: TensorPool, codes: FileTensor) -> StoredTensor:
        scales = pool.take(f"{codes.name}_scale", WIDE_FLOATS + E8M0)
        # Older versions saved zero points for floats too, which are symmetric.
        pool.find(f"{codes.name}_zero_point", (*FP8, *WIDE_FLOATS, torch.int8))
        return read_bytes(codes, scales, _blocks(self._schemes("float", codes.name)))

    def _read_int8(self, pool: TensorPool, codes: FileTensor) -> StoredTensor:
        """A byte for each code, even if it has fewer bits."""
        schemes = self._schemes("int", codes.name)
        bits = max(scheme.num_bits for scheme in schemes)

        def load() -> Tensor:
            values = codes.load()
            if bits < 8 and max(int(values.max()), ~int(values.min())).bit_length() >= bits:
                raise OnwardError(f"{codes.name} has more than the {bits} bits of its config group")
            return values

        return _read_integers(pool, codes.name, codes.shape, load, bits, schemes)

    def _read_words(self, pool: TensorPool, name: str, words: FileTensor) -> StoredTensor:
        sizes = pool.take(f"{name}_shape", _INDICES, (len(words.shape),))
        shape: Shape = tuple(sizes.load().tolist())
        schemes = [
            scheme
            for scheme in self._schemes("int", name)
            if words.shape == (*shape[:-1], ceil_div(shape[-1] * scheme.num_bits, 32))
        ]
        if len(shape) < 2 or len({scheme.num_bits for scheme in schemes}) != 1:
            raise misshapen(words)
        bits = schemes[0].num_bits

        def load() -> Tensor:
            return centre(unpack(words.load(), bits, shape[-1]), bits)

        return _read_integers(pool, name, shape, load, bits, schemes)


def read_packed_fp4(pool: TensorPool, codes: FileTensor, name: str) -> StoredTensor:
    return read_fp4(pool, codes, name, "_global_scale", torch.reciprocal)


def _read_integers(
    pool: TensorPool,
    name: str,
    shape: Shape,
    load_codes: Callable[[], Tensor],
    bits: int,
    schemes: list[_Weights],
) -> StoredTensor:
    """The weight has one of the `schemes`."""
    scales = pool.take(f"{name}_scale", WIDE_FLOATS)
    grid = ScaleGrid.fit(name, shape, scales.shape, _blocks(schemes))
    symmetric = all(scheme.symmetric for scheme in schemes)
    zeros = None
    if f"{name}_zero_point" in pool or not any(scheme.symmetric for scheme in schemes):
        zeros = pool.take(f"{name}_zero_point", (torch.int8, torch.int32))
        packed = (*shape[:-2], ceil_div(shape[-2] * bits, 32), grid.groups)
        if zeros.shape != (scales.shape if zeros.dtype == torch.int8 else packed):
            raise misshapen(zeros)
    reorders = grid.groups > 1 and all(map(_reorders, schemes))
    read_g_idx = pool.take if reorders else pool.find
    g_idx = read_g_idx(f"{name}_g_idx", _INDICES, (*shape[:-2], shape[-1]))

    def load() -> QuantizedMatrix:
        matrix = QuantizedMatrix(load_codes(), bits, grid.by_row(scales.load()))
        if zeros and zeros.dtype == torch.int8:
            matrix = with_zero_points(matrix, grid.by_row(zeros.load()).values, symmetric)
        elif zeros:  # Packed down the rows.
            points = centre(unpack(zeros.load().mT, bits, shape[-2]), bits)
            matrix = with_zero_points(matrix, points.mT.contiguous(), symmetric)
        return with_act_order(matrix, g_idx, reorders) if g_idx else matrix

    return StoredTensor(shape, load, grid.format(f"INT{bits}", bits, scales))


def _blocks(schemes: list[_Weights]) -> list[Block]:
    return [scheme.block for scheme in schemes if scheme.block]


def _reorders(scheme: _Weights) -> bool:
    return scheme.actorder in (True, "group", "dynamic")
