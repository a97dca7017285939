"""Elementary functions on vectors, good to about one part in ten million."""

import math
from typing import Any

from onward_worker.kernels.cpu.compiler import inline
from onward_worker.kernels.cpu.primitive import Vector
from onward_worker.kernels.cpu.vectors import bits_of, from_bits, multiply_add, to_floats, where
from onward_worker.kernels.operands import Activation

LOG2_E = math.log2(math.e)
LOWEST = -3e38

_ROUNDER = 1.5 * 2**23
"""Adding this leaves the nearest integer in a float's low bits."""
_SQRT_HALF_BITS = 0x3F3504F3
_GELU, _GELU_TANH = Activation.GELU.value, Activation.GELU_TANH.value
_RELU = Activation.RELU.value
_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)


@inline
def maximum(x: Vector, y: Vector) -> Vector:
    return where(x > y, x, y)


@inline
def clamp(x: Vector, low: float, high: float) -> Vector:
    return where(x < low, low, where(x > high, high, x))


@inline
def nearest(x: Vector) -> Vector:
    return (x + _ROUNDER) - _ROUNDER


@inline
def magnitude(x: Vector) -> Vector:
    return from_bits(bits_of(x) & 0x7FFFFFFF)


@inline
def to_int16(x: Vector, scale: Any) -> Vector:
    """Each lane's low half holds `x * scale`, rounded."""
    return bits_of(multiply_add(x, scale, _ROUNDER))


@inline
def exp2(x: Vector) -> Vector:
    """For x up to 127. Zero from -127 down."""
    x = where(x < -127.0, -127.0, x)
    shifted = x + (_ROUNDER + 127)
    fraction = x - (shifted - (_ROUNDER + 127))
    power = multiply_add(fraction, 1.3276472e-3, 9.675541e-3)
    power = multiply_add(power, fraction, 5.5507133e-2)
    power = multiply_add(power, fraction, 0.2402212)
    power = multiply_add(power, fraction, 0.69314697)
    return multiply_add(power, fraction, 1.0) * from_bits(bits_of(shifted) << 23)


@inline
def log(x: Vector) -> Vector:
    """For positive, normal x, from the series of artanh around a mantissa of 1."""
    offset = bits_of(x) - _SQRT_HALF_BITS
    mantissa = from_bits((offset & 0x7FFFFF) + _SQRT_HALF_BITS)
    exponent = to_floats(offset & -0x800000)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = multiply_add(
        multiply_add(multiply_add(square, 2 / 7, 2 / 5), square, 2 / 3), square, 2.0
    )
    return multiply_add(exponent, math.log(2) / 2**23, series * ratio)


@inline
def gate(x: Vector, opening: Vector) -> Vector:
    """x * sigmoid(opening)"""
    return x / (1.0 + exp2(where(opening < -87.0, -87.0, opening) * -LOG2_E))


@inline
def silu(x: Vector) -> Vector:
    return gate(x, x)


@inline
def gelu(x: Vector) -> Vector:
    """max(x, 0) less |x| times the normal tail beyond it, whose log2 is a fitted polynomial."""
    size = magnitude(x)
    tail = multiply_add(multiply_add(size, -4.7330926e-4, 7.0845567e-3), size, -5.1827381e-2)
    tail = multiply_add(multiply_add(tail, size, -0.45999244), size, -1.1507879)
    return (x + size) * 0.5 - size * exp2(multiply_add(tail, size, -1.0000376))


@inline
def activate(x: Vector, kind: int) -> Vector:
    """`kind` is an `Activation`, of which SiLU is the default."""
    if kind == _GELU:
        return gelu(x)
    if kind == _GELU_TANH:
        return gate(x, x * multiply_add(x * x, 0.044715 * _TANH_SLOPE, _TANH_SLOPE))
    if kind == _RELU:
        return where(x < 0.0, 0.0, x)
    return silu(x)
