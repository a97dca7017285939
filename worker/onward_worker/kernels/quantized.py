"""The one form that every quantized checkpoint is read into, before a platform packs it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from onward_protocol.arrays import ceil_div

E2M1_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""The values of 4-bit floats, doubled. MXFP4 and NVFP4 halve their scales to match."""


@dataclass(frozen=True)
class GroupValues:
    """A number for each run of `size` columns in each row. The last run may be short."""

    values: Tensor
    """[..., rows, runs], in the narrowest of int8, float16, bfloat16 and float32 that is exact."""
    size: int

    def regroup(self, size: int, columns: int, start: int = 0) -> Self:
        """For `columns` from `start` on. No new run may straddle two old ones."""
        if size == self.size and start % size == 0:
            return replace(
                self, values=self.values[..., start // size :][..., : -(-columns // size)]
            )
        firsts = torch.arange(start, start + columns, size, device=self.values.device)
        return replace(self, values=self.values[..., firsts // self.size], size=size)

    def narrow(self, start: int, columns: int) -> Self:
        is_one_run = start // self.size == (start + columns - 1) // self.size
        return self.regroup(columns if is_one_run else math.gcd(self.size, start), columns, start)

    def spread(self, columns: int) -> Tensor:
        """As float32 that broadcasts to the matrix."""
        values = self.values.float()
        return (
            values
            if self.size >= columns
            else values.repeat_interleave(self.size, -1)[..., :columns]
        )


_GROUPED = ("scales", "scale_factors", "offsets", "offset_factors")


@dataclass(frozen=True)
class QuantizedMatrix:
    """A weight is `level * scale * scale_factor + offset * offset_factor`, less what is None.

    It is [outputs, inputs], or a stack of such matrices.
    """

    codes: Tensor
    """One byte each: int8, or a type of FP8."""
    bits: int
    scales: GroupValues
    offsets: GroupValues | None = None
    signed: bool = True
    """Otherwise the codes run from 0 up, and have at most 7 bits."""
    levels: tuple[int, ...] | None = None
    """An int8 for each unsigned 4-bit code. Without them, a code is its own level."""
    scale_factors: GroupValues | None = None
    """For scales that are quantized too, as in K-quants and NVFP4."""
    offset_factors: GroupValues | None = None
    order: Tensor | None = None
    """[..., inputs], int32: the input that each column reads, as with GPTQ's act-order."""

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dequantize(self) -> Tensor:
        """As float32, with the columns in the order of the inputs."""
        columns = self.shape[-1]
        weights = self.without_levels().codes.float()
        weights *= _product(self.scales, self.scale_factors).spread(columns)
        if self.offsets:
            weights += _product(self.offsets, self.offset_factors).spread(columns)
        if self.order is None:
            return weights
        return weights.scatter(-1, self.order.long().unsqueeze(-2).expand(self.shape), weights)

    def without_levels(self) -> Self:
        if self.levels is None:
            return self
        table = torch.tensor(self.levels, dtype=torch.int8, device=self.codes.device)
        bits = max(max(self.levels), ~min(self.levels)).bit_length() + 1
        return replace(self, codes=table[self.codes.int()], bits=bits, signed=True, levels=None)

    def without_factors(self) -> Self:
        offsets = self.offsets and _product(self.offsets, self.offset_factors)
        scales = _product(self.scales, self.scale_factors)
        return replace(
            self, scales=scales, offsets=offsets, scale_factors=None, offset_factors=None
        )

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Applies a change that leaves the last dimension alone to all but the `order`."""
        grouped = {
            name: replace(own, values=change(own.values))
            for name in _GROUPED
            if (own := getattr(self, name))
        }
        return replace(self, codes=change(self.codes), **grouped)

    def to(self, device: torch.device) -> Self:
        order = None if self.order is None else self.order.to(device)
        return replace(self.map_rows(lambda tensor: tensor.to(device)), order=order)

    def narrow(self, dim: int, start: int, size: int) -> Self:
        """The columns of a matrix with an `order` cannot be divided."""
        if size == self.shape[dim]:
            return self
        if (dim := dim % len(self.shape)) < len(self.shape) - 1:
            part = self.map_rows(lambda tensor: tensor.narrow(dim, start, size))
            if self.order is not None and dim < len(self.shape) - 2:
                part = replace(part, order=self.order.narrow(dim, start, size))
            return part
        assert self.order is None
        grouped = {n: own.narrow(start, size) for n in _GROUPED if (own := getattr(self, n))}
        return replace(self, codes=self.codes.narrow(dim, start, size), **grouped)

    def as_stack(self) -> Self:
        if len(self.shape) == 3:
            return self
        order = None if self.order is None else self.order[None]
        return replace(self.map_rows(lambda tensor: tensor[None]), order=order)


def concatenate(parts: Sequence[QuantizedMatrix], dim: int = 0) -> QuantizedMatrix | None:
    """Along rows or matrices, in a format that holds every part exactly. None if there is none."""
    if len(parts) == 1:
        return parts[0]
    first, columns = parts[0], parts[0].shape[-1]
    if any(part.codes.dtype != first.codes.dtype for part in parts):
        return None
    if any(part.levels != first.levels for part in parts):
        parts = [part.without_levels() for part in parts]
    order = None
    if any(part.order is not None for part in parts):
        orders = [_order_of(part) for part in parts]
        is_along_rows = dim % len(first.shape) == len(first.shape) - 2
        if is_along_rows and not all(torch.equal(own, orders[0]) for own in orders):
            return None
        order = orders[0] if is_along_rows else torch.cat(orders, dim)

    def joined(name: str) -> GroupValues | None:
        given: list[GroupValues | None] = [getattr(part, name) for part in parts]
        if not (present := [own for own in given if own]):
            return None
        size = math.gcd(*(own.size for own in present if own.size < columns)) or columns
        dtype = functools.reduce(torch.promote_types, (own.values.dtype for own in present))
        neutral, runs = int(name != "offsets"), ceil_div(columns, size)
        values = [
            own.regroup(size, columns).values.to(dtype)
            if own
            else part.codes.new_full((*part.shape[:-1], runs), neutral, dtype=dtype)
            for own, part in zip(given, parts, strict=True)
        ]
        return GroupValues(torch.cat(values, dim), size)

    signed, (scales, scale_factors, offsets, offset_factors) = (
        any(part.signed for part in parts),
        map(joined, _GROUPED),
    )
    assert scales is not None
    bits = max(part.bits + (signed and not part.signed) for part in parts)
    codes = torch.cat([part.codes for part in parts], dim)
    given = (offsets, signed, parts[0].levels, scale_factors, offset_factors, order)
    return QuantizedMatrix(codes, bits, scales, *given)


def _order_of(part: QuantizedMatrix) -> Tensor:
    if part.order is not None:
        return part.order
    plain = torch.arange(part.shape[-1], dtype=torch.int32, device=part.codes.device)
    return plain.expand(*part.shape[:-2], -1)


def _product(values: GroupValues, factors: GroupValues | None) -> GroupValues:
    if factors is None:
        return values
    if factors.values.shape[-1] == 1:
        return GroupValues(values.values.float() * factors.values.float(), values.size)
    columns = min(own.size * own.values.shape[-1] for own in (values, factors))
    size = math.gcd(factors.size, values.size if values.values.shape[-1] > 1 else 0)
    first, second = (own.regroup(size, columns).values.float() for own in (values, factors))
    return GroupValues(first * second, size)
