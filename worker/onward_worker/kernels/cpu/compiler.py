"""How kernels and their helpers are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.core.caching import UserProvidedCacheLocator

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


class Locator(UserProvidedCacheLocator):  # type: ignore[misc]
    """The folder's name says what the sources hold, so their path and their age do not matter."""

    @classmethod
    def get_suitable_cache_subpath(cls, source: str) -> str:
        return "code"

    def get_source_stamp(self) -> int:
        return 0


def compile_kernel(kernel: Callable[..., None], signature: Signature, cache: str | None) -> Any:
    """A C-callable version, with `address` and `ctypes`. `cache` is the folder that keeps it."""
    numba.config.CACHE_DIR, numba.config.CACHE_LOCATOR_CLASSES = cache, f"{__name__}.Locator"
    declared = types.void(*map(_numba_type, signature))
    return numba.cfunc(declared, cache=cache is not None, **_OPTIONS)(kernel)


def _numba_type(argument: str | int | None) -> Any:
    if isinstance(argument, str):
        return types.CPointer(getattr(types, argument))
    return types.int64 if argument is None else types.literal(argument)
