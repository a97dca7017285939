"""Weights that stay quantized. A platform that expands a format to floats passes with those."""

import contextlib
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from onward_protocol.arrays import ceil_div
from onward_protocol.errors import OnwardError
from onward_worker.doctor.harness import Check, Outcome, RandomOperands, Work, once
from onward_worker.kernels import ops
from onward_worker.kernels.operands import Shard, Weight
from onward_worker.kernels.quantized import E2M1_LEVELS, GroupValues, QuantizedMatrix
from onward_worker.weights.formats import reads_codes

_BATCHES = (1, 40, 520)
"""Kernels may differ for one row, a few tiles of them, and a prefill."""
_TOLERANCE = 2e-2
"""Even in float32, since a platform may round the activations."""


class RandomFormat(NamedTuple):
    bits: int
    group: int | None
    """None is a whole row."""
    signed: bool = True
    has_offsets: bool = False
    levels: tuple[int, ...] | None = None
    factor_group: int | None = None
    has_order: bool = False
    dtype: torch.dtype = torch.int8

    def draw(self, device: torch.device, *shape: int) -> QuantizedMatrix:
        """Inputs of about 1 give outputs of about 1."""
        *rows, inputs = shape

        def values(size: int, usual: float, dtype: torch.dtype) -> GroupValues:
            drawn = torch.rand(*rows, ceil_div(inputs, size), device=device) + 0.5
            return GroupValues((drawn * usual).to(dtype), size)

        least, largest = -(1 << self.bits - 1) * self.signed, 2.0 ** (self.bits - 1)
        if self.dtype.is_floating_point:
            codes, largest = torch.randn(shape, device=device).to(self.dtype), 1.0
        else:
            codes = torch.randint(least, least + 2**self.bits, shape, device=device).to(self.dtype)
        step = inputs**-0.5 / (max(self.levels) if self.levels else largest)
        fields = {}
        for name, usual in [("scale", step), ("offset", -step * largest)][: 1 + self.has_offsets]:
            if self.factor_group:
                fields[f"{name}s"] = values(self.group or inputs, 32, torch.int8)
                fields[f"{name}_factors"] = values(self.factor_group, usual / 32, torch.float32)
            else:
                fields[f"{name}s"] = values(self.group or inputs, usual, torch.float16)
        order = None
        if self.has_order:
            order = torch.rand(*rows[:-1], inputs, device=device).argsort().int()
        coding = {"signed": self.signed, "levels": self.levels, "order": order}
        return QuantizedMatrix(codes, self.bits, **fields, **coding)  # type: ignore[arg-type]


FORMATS = {
    "Q4_0": RandomFormat(4, 32),
    "Q8_0": RandomFormat(8, 32),
    "Q4_K": RandomFormat(4, 32, signed=False, has_offsets=True, factor_group=256),
    "Q5_K": RandomFormat(5, 32, signed=False, has_offsets=True, factor_group=256),
    "Q6_K": RandomFormat(6, 16, factor_group=256),
    "MXFP4": RandomFormat(4, 32, signed=False, levels=E2M1_LEVELS),
    "GPTQ": RandomFormat(4, 128, signed=False, has_offsets=True, has_order=True),
    "FP8 rows": RandomFormat(8, None, dtype=torch.float8_e4m3fn),
    "FP8 blocks": RandomFormat(8, 128, dtype=torch.float8_e4m3fn),
}


def _pack(given: RandomOperands, matrix: QuantizedMatrix) -> Weight:
    options = (None, False, given.dtype)
    kept = ops.pack_quantized(matrix, *options) if reads_codes(ops.pack_quantized) else None
    return kept or ops.pack_weight(matrix.dequantize(), *options)


def _multiply(given: RandomOperands, weight: Weight, bits: int) -> Outcome:
    """The inputs are exact in FP8, with the scale that their largest gives them."""
    x = given.activations(sum(_BATCHES), given.sizes.width)
    x = (x.float() * 64).clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype)
    x[:, 0] = 448
    batches, count = torch.split(x / 64, list(_BATCHES)), given.sizes.inner * given.sizes.width
    work = Work(lambda: ops.linear(batches[0], weight), count * bits // 8, 2 * count)
    return torch.cat([ops.linear(rows, weight) for rows in batches]), work


def _linear(given: RandomOperands, form: RandomFormat) -> Outcome:
    matrix = form.draw(given.device, given.sizes.inner, given.sizes.width)
    return _multiply(given, _pack(given, matrix), form.bits)


def _rounded_linear(given: RandomOperands, bits: int, is_fp8: bool = False) -> Outcome:
    """As `--quantization` makes it. The reference is not rounded."""
    operands = (given.floats(given.sizes.inner, given.sizes.width) / 64, None, False, given.dtype)
    weight = None
    if reads_codes(ops.pack_fp8 if is_fp8 else ops.pack_weight):
        with contextlib.suppress(OnwardError):
            weight = ops.pack_fp8(*operands) if is_fp8 else ops.pack_weight(*operands, bits)
    return _multiply(given, weight or ops.pack_weight(*operands), bits)


def _embed(given: RandomOperands) -> Outcome:
    count = given.sizes.tokens
    table = _pack(given, FORMATS["Q6_K"].draw(given.device, count, given.sizes.width))
    token_ids = given.ints(count, count)
    return once(lambda: ops.embed(table, token_ids, 3.0))


def _experts(given: RandomOperands) -> Outcome:
    """Each of eight experts has its own order of the inputs, and one of them is new."""
    tokens, width = given.sizes.sequences, given.sizes.width
    stack, incoming = (
        _pack(given, FORMATS["GPTQ"].draw(given.device, count, width // 8, width))
        for count in (8, 1)
    )
    ops.replace_expert(stack, 3, incoming)
    x, shares = given.activations(tokens, width), given.floats(tokens, 1)
    routes = ops.sort_routes(given.ints(8, tokens, 1), given.ints(1, 8), Shard.of(8))

    def run() -> Tensor:
        return ops.combine_experts(ops.expert_linear(x, stack, routes), routes.places, shares, None)

    return run(), Work(run, width * width // 2, tokens * width * width // 4)


_STORED, _ROUNDED = ("pack_quantized", "linear"), ("pack_weight", "linear")

QUANTIZED_CHECKS = (
    *(
        Check(f"linear, {name}", _STORED, functools.partial(_linear, form=form), _TOLERANCE)
        for name, form in FORMATS.items()
    ),
    Check("embed, Q6_K", ("embed",), _embed, _TOLERANCE),
    Check("experts, GPTQ", ("expert_linear", "replace_expert"), _experts, _TOLERANCE),
    Check("linear, to 8 bits", _ROUNDED, functools.partial(_rounded_linear, bits=8), _TOLERANCE),
    Check("linear, to 5 bits", _ROUNDED, functools.partial(_rounded_linear, bits=5), 0.1),
    Check(
        "linear, to FP8",
        ("pack_fp8", "linear"),
        functools.partial(_rounded_linear, bits=8, is_fp8=True),
        tolerance=5e-2,
    ),
)
