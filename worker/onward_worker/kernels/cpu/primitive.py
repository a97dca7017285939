"""Declares a function that Numba compiles to the LLVM instructions it emits."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

LANES = 32
"""LLVM splits a vector into as many registers as the processor needs."""

Vector = Any
Pointer = Any
Value = Any
Emitter = Callable[..., Any]

I8, I16, I32, I64, F32 = *(ir.IntType(bits) for bits in (8, 16, 32, 64)), ir.FloatType()


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, name: str, element: Any) -> None:
        self.llvm = ir.VectorType(element, LANES)
        super().__init__(name)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, kind.llvm)


FLOATS, WORDS, MASK = (
    VectorType("floats", F32),
    VectorType("words", I32),
    VectorType("mask", ir.IntType(1)),
)


def primitive(result: Any) -> Callable[[Emitter], Callable[..., Any]]:
    """Decorates `emit(builder, *values)`, which kernels call without the builder.

    `result` is a Numba type, or a function from the arguments' types to one.
    """

    def decorate(emit: Emitter) -> Emitter:
        declare(emit, (types.VarArg(types.Any),), result, emit)
        return emit

    return decorate


def declare(name: Any, pattern: tuple[Any, ...], result: Any, emit: Emitter) -> None:
    """Give `name`, a function or an operator, a meaning for arguments of these classes of type."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = staticmethod(name)
        prefer_literal = True

        def generic(self, arguments: tuple[Any, ...], _: Any) -> Any:
            for argument, kind in zip(arguments, pattern, strict=False):
                if isinstance(kind, type) and not isinstance(argument, kind):
                    return None
            fixed = isinstance(result, types.Type)
            return signature(result if fixed else result(*arguments), *arguments)

    def lower(context: Any, builder: Any, call: Any, values: list[Value]) -> Value:
        values = [
            I64(kind.literal_value) if isinstance(kind, types.IntegerLiteral) else value
            for kind, value in zip(call.args, values, strict=True)
        ]
        emitted = emit(Builder(builder, context.get_value_type(call.return_type)), *values)
        return context.get_dummy_value() if emitted is None else emitted

    infer_global(name, types.Function(Template))
    lower_builtin(name, *pattern)(lower)


class Builder:
    """llvmlite's builder, with the result's type and a few compound instructions."""

    def __init__(self, builder: Any, result: Any) -> None:
        self._builder = builder
        self.result = result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._builder, name)

    def intrinsic(self, name: str, result: Any, *values: Value) -> Value:
        kind = ir.FunctionType(result, [value.type for value in values])
        return self.call(self.module.declare_intrinsic(name, fnty=kind), values)

    def pick(self, first: Value, second: Value, lanes: Any) -> Value:
        lanes = list(lanes)
        return self.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))

    def spread(self, value: Value, kind: Any) -> Value:
        """A vector as it is, or a scalar converted and copied to every lane."""
        if isinstance(value.type, ir.VectorType):
            return value
        if value.type != kind.element:
            if kind.element != F32:
                value = self.trunc(value, kind.element)
            elif isinstance(value.type, ir.IntType):
                value = self.sitofp(value, F32)
            else:
                value = self.fptrunc(value, F32)
        single = self.insert_element(kind(ir.Undefined), value, I32(0))
        return self.pick(single, single, [0] * kind.count)

    def pairs(self, words: Value) -> Value:
        return self.bitcast(words, ir.VectorType(I16, 2 * words.type.count))
