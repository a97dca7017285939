"""How kernels and their helpers are compiled and linked."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import binding as llvm
from numba import types

Signature = tuple[str | int | None, ...]
"""Per argument: the element type of a pointer, the value of a constant, or None for an int64."""

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "_nrt": False}
_HELPER_OPTIONS = {**_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def inline(function: Function) -> Function:
    """A helper of kernels, expanded where it is called."""
    return cast(Function, numba.njit(forceinline=True, **_HELPER_OPTIONS)(function))


def subroutine(function: Function) -> Function:
    """A helper of kernels that is too long to repeat."""
    return cast(Function, numba.njit(**_HELPER_OPTIONS)(function))


def compile_kernel(kernel: Callable[..., None], signature: Signature) -> bytes:
    """The name of a C-callable version, a zero, and an object file that has it."""
    compiled = numba.cfunc(types.void(*map(_numba_type, signature)), **_OPTIONS)(kernel)
    _, _, (code, _) = compiled._library.serialize_using_object_code()
    return b"\0".join([compiled.native_name.encode(), code])


def link(compiled: bytes) -> int:
    """The function's address. Numba's own cache would first take 0.3 s to prepare its compiler."""
    name, _, code = compiled.partition(b"\0")
    machine = llvm.Target.from_default_triple().create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address: int = engine.get_function_address(name.decode())
    engine.detach()  # The code lasts as long as the process.
    return address


def _numba_type(argument: str | int | None) -> Any:
    if isinstance(argument, str):
        return types.CPointer(getattr(types, argument))
    return types.int64 if argument is None else types.literal(argument)
