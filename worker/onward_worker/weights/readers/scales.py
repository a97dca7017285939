"""Which weights each stored scale applies to, and what zero points and act-order add to that."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from pydantic import PositiveInt
from torch import Tensor

from onward_protocol.arrays import ceil_div
from onward_protocol.errors import OnwardError
from onward_worker.kernels.quantized import GroupValues, QuantizedMatrix
from onward_worker.weights.checkpoint import Shape, StoredFormat, StoredTensor
from onward_worker.weights.readers.tensor_files import FileTensor

WIDE_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
E8M0 = (torch.uint8, torch.float8_e8m0fnu)
"""Powers of two, as in the MX formats."""

Block = tuple[PositiveInt, PositiveInt]
"""Rows and columns."""


class ScaleGrid(NamedTuple):
    """Each matrix of a weight of this `shape` has a scale for every block."""

    shape: Shape
    height: int
    width: int

    @classmethod
    def fit(cls, name: str, shape: Shape, scales: Shape, blocks: Iterable[Block] = ()) -> Self:
        """Only the config's `blocks` can tell the size of blocks that do not divide the matrix."""
        *stack, rows, columns = shape
        if math.prod(scales) == 1:
            return cls(shape, rows, columns)
        padded = scales + (1,) * (len(shape) - len(scales))
        evenly = [(1, columns // padded[-1])] if columns % padded[-1] == 0 else []
        for sizes in (blocks, [*evenly, (rows, columns)]):
            fits = {
                (min(height, rows), min(width, columns))
                for height, width in sizes
                if padded == (*stack, ceil_div(rows, height), ceil_div(columns, width))
            }
            if len(fits) > 1:
                raise OnwardError(f"the scales of {name} fit several sizes in quantization_config")
            if fits:
                return cls(shape, *fits.pop())
        raise OnwardError(
            f"the scales of {name} have shape {scales}, which fits neither its rows nor "
            "the groups or blocks in quantization_config"
        )

    @property
    def groups(self) -> int:
        """In each row."""
        return ceil_div(self.shape[-1], self.width)

    def format(self, name: str, bits: int, scales: FileTensor) -> StoredFormat:
        assert isinstance(scales.dtype, torch.dtype)
        share = 8 * scales.dtype.itemsize * math.prod(scales.shape) / math.prod(self.shape)
        return StoredFormat(name, bits + share)

    def by_row(self, values: Tensor) -> GroupValues:
        """A copy of the stored `values`, in a type that kernels read."""
        *stack, rows, _ = self.shape
        if values.dtype in E8M0:
            values = values.view(torch.float8_e8m0fnu).to(torch.bfloat16)
        elif values.dtype == torch.float8_e4m3fn:
            values = values.to(torch.float16)
        if values.numel() == 1:
            values = values.reshape(()).expand(*stack, 1, 1)
        values = values.reshape(*stack, -1, self.groups)
        return GroupValues(values.index_select(-2, torch.arange(rows) // self.height), self.width)


def with_zero_points(matrix: QuantizedMatrix, zeros: Tensor, symmetric: bool) -> QuantizedMatrix:
    """`zeros` are int8, one for each scale.

    They go only if the config says `symmetric`, so that all experts of a layer have one format.
    """
    if symmetric and not zeros.any():
        return matrix
    scales = matrix.scales  # These take the sign, because -128 has no opposite in int8.
    factors = replace(scales, values=-scales.values)
    return replace(matrix, offsets=replace(scales, values=zeros), offset_factors=factors)


def with_act_order(matrix: QuantizedMatrix, g_idx: FileTensor, reorders: bool) -> QuantizedMatrix:
    """`g_idx` gives each column's group. If the config `reorders`, there is always an order."""
    groups, order = g_idx.load().sort(stable=True)
    places = torch.arange(matrix.shape[-1])
    if (groups != places // matrix.scales.size).any():
        raise OnwardError(
            f"{g_idx.name} does not divide the columns into groups of {matrix.scales.size}"
        )
    if not reorders and (order == places).all():
        return matrix
    codes = matrix.codes.gather(-1, order.unsqueeze(-2).expand(matrix.shape))
    return replace(matrix, codes=codes, order=order.int())


def with_input_factors(stored: StoredTensor, factors: Callable[[], Tensor]) -> StoredTensor:
    """AWQ and SmoothQuant scale each input. No group can hold that, so the weight is expanded."""

    def load() -> Tensor:
        matrix = stored.load()
        assert isinstance(matrix, QuantizedMatrix)
        return matrix.dequantize().mul_(factors())

    return stored._replace(load=load, format=stored.format and stored.format._replace(codes=None))
