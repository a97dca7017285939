"""How a checkpoint's own codes and scales lie in a panel, and the primitives that read them.

A panel is a stream of spans, each of up to 256 inputs by 32 outputs. A span has the factors of its
scales and offsets, then each group's scales, then each group's offsets, and then units of codes.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from llvmlite import ir
from numba import types

from onward_protocol.arrays import aligned
from onward_worker.kernels.cpu.isa import ISA
from onward_worker.kernels.cpu.primitive import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    LANES,
    Builder,
    Value,
    primitive,
)
from onward_worker.kernels.cpu.tile_primitives import (
    ROW_WORDS,
    UNIT,
    add_words,
    address,
    join,
    split,
    unpacked,
)
from onward_worker.kernels.cpu.vectors import multiply_add

UNIT_INPUTS = 2 * UNIT
VALUE_TYPES = (None, torch.int8, torch.float16, torch.bfloat16, torch.float32)
_ELEMENTS = (None, I8, ir.HalfType(), I16, F32)


class CodeLayout(NamedTuple):
    """A kernel is compiled for each, and takes it as one constant."""

    bits: int
    signed: int
    has_levels: int
    group: int
    span: int
    has_factors: int
    scale_type: int
    """An index into VALUE_TYPES."""
    offset_type: int

    def __int__(self) -> int:
        return int.from_bytes(self._replace(span=self.span // UNIT_INPUTS))

    @classmethod
    def of(cls, number: int) -> Self:
        layout = cls(*number.to_bytes(len(cls._fields)))
        return layout._replace(span=layout.span * UNIT_INPUTS)

    @property
    def sections(self) -> tuple[int, int, int, int, int]:
        """The bytes before a span's offset factors, scales, offsets, codes and end."""
        factors = 4 * LANES * self.has_factors
        scales, offsets = (
            self.span // self.group * LANES * (dtype.itemsize if dtype else 0)
            for dtype in (VALUE_TYPES[self.scale_type], VALUE_TYPES[self.offset_type])
        )
        first = factors * (2 if offsets else 1)
        codes = aligned(first + scales + offsets)
        return factors, first, first + scales, codes, codes + self.span * LANES * self.bits // 8


def _same(kind: Any, *_: Any) -> Any:
    return kind


@primitive(types.UniTuple(types.int64, 3))
def layout_sizes(b: Builder, layout: Value) -> Value:
    """The inputs in a group and in a span, and a span's bytes."""
    own = CodeLayout.of(layout.constant)
    return b.result([I64(size) for size in (own.group, own.span, own.sections[-1])])


@primitive(types.UniTuple(FLOATS, 2))
def group_scales(b: Builder, span: Value, group: Value, layout: Value) -> Value:
    """The scales and the offsets of a span's group."""
    own, both = CodeLayout.of(layout.constant), b.result(None)
    offset_factors, scales, offsets, *_ = own.sections
    places = [(own.scale_type, scales, 0), (own.offset_type, offsets, offset_factors)]
    for index, (kind, first, factors) in enumerate(places):
        if element := _ELEMENTS[kind]:
            vectors = address(b, span, first, ir.VectorType(element, LANES))
            values = _as_floats(b, b.load(b.gep(vectors, [group]), align=LANES))
            if own.has_factors:
                values = b.fmul(values, b.load(address(b, span, factors, values.type), align=4))
            both = b.insert_value(both, values, index)
    return both


def _as_floats(b: Builder, values: Value) -> Value:
    words = ir.VectorType(I32, LANES)
    if values.type.element == I16:
        return b.bitcast(b.shl(b.zext(values, words), words(16)), FLOATS.llvm)
    if values.type.element == I8:
        return b.sitofp(values, FLOATS.llvm)
    return values if values.type.element == F32 else b.fpext(values, FLOATS.llvm)


def _levels(
    b: Builder, span: Value, unit: Value, table: Value, own: CodeLayout, lane: int, lanes: int
) -> Iterator[Value]:
    """The words of one of a span's units."""
    first = b.add(b.mul(unit, I64(own.bits * LANES * 4)), I64(own.sections[3]))
    codes = b.bitcast(b.gep(span, [first]), I32.as_pointer())
    for words in unpacked(b, codes, own.bits, lane, lanes, bool(own.signed)):
        yield _look_up(b, words, table) if own.has_levels else words


def _look_up(b: Builder, words: Value, table: Value) -> Value:
    """Each 16-bit code moves to its high byte, so that the level comes back with its sign."""
    octets, halves = ir.VectorType(I8, 4 * ISA.lanes), ir.VectorType(I16, 2 * ISA.lanes)
    levels = b.load(address(b, table, 0, ir.VectorType(I8, 16)), align=4)
    levels = b.pick(levels, levels, [i % 16 for i in range(octets.count)])

    def look_up(codes: Value) -> Value:
        indices = b.bitcast(b.shl(b.pairs(codes), halves(8)), octets)
        found = b.intrinsic(f"llvm.x86.{ISA.byte_shuffle}", octets, levels, indices)
        return b.bitcast(b.ashr(b.bitcast(found, halves), halves(8)), codes.type)

    return join(b, [look_up(register) for register in split(b, words, ISA.lanes)])


@primitive(types.void)
def unpack_codes(
    b: Builder, out: Value, span: Value, unit: Value, table: Value, layout: Value
) -> None:
    own = CodeLayout.of(layout.constant)
    for k, words in enumerate(_levels(b, span, unit, table, own, 0, LANES)):
        b.store(words, address(b, out, k * LANES, words.type), align=4)


@primitive(_same)
def add_code_product(
    b: Builder,
    tile: Value,
    x: Value,
    span: Value,
    unit: Value,
    table: Value,
    layout: Value,
    half: Value,
    ahead: Value,
) -> Value:
    """`add_packed_product` for codes. Half 0 is the whole unit, unless that holds two groups."""
    own = CodeLayout.of(layout.constant)
    words = min(own.group // 2, UNIT)
    wanted = range(half.constant * words, min((half.constant + 1) * words, UNIT))
    lines = -(-own.sections[-1] * UNIT_INPUTS // (64 * own.span))

    def weights(lane: int, lanes: int) -> Iterator[Value]:
        return _levels(b, span, unit, table, own, lane, lanes)

    return add_words(b, tile, x, weights, wanted, ahead, lines) if wanted else tile


@primitive(types.void)
def add_scaled(
    b: Builder,
    sums: Value,
    tile: Value,
    scales: Value,
    offsets: Value,
    input_sums: Value,
    layout: Value,
) -> None:
    """Ends a group: each row of float `sums` gains its integer products, and its offsets' share."""
    for row in range(tile.type.count):
        cell = address(b, sums, row * LANES, FLOATS.llvm)
        products = b.sitofp(b.extract_value(tile, row), FLOATS.llvm)
        total = multiply_add(b, products, scales, b.load(cell, align=4))
        if CodeLayout.of(layout.constant).offset_type:
            inputs = b.load(address(b, input_sums, row * ROW_WORDS, F32))
            total = multiply_add(b, inputs, offsets, total)
        b.store(total, cell, align=4)
