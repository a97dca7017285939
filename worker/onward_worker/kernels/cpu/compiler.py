"""Compiles kernels with Numba, and keeps them on disk."""

import functools
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from onward_worker.kernels.cpu.isa import TARGET

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "_nrt": False}
_HELPER_OPTIONS = {**_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

on_compile: Callable[[str], None] = lambda name: None  # noqa: E731
"""Told each kernel's name before it is compiled or loaded, to show progress."""


def inline(function: Function) -> Function:
    """A helper of kernels, expanded where it is called."""
    return cast(Function, numba.njit(forceinline=True, **_HELPER_OPTIONS)(function))


def subroutine(function: Function) -> Function:
    """A helper of kernels that is too long to repeat."""
    return cast(Function, numba.njit(**_HELPER_OPTIONS)(function))


@functools.cache
def compile_native(function: Callable[..., None], arguments: tuple[Any, ...]) -> Any:
    """A C-callable version of `function`, with `address` and `ctypes` attributes."""
    on_compile(function.__name__)
    signature = numba.types.void(*arguments)
    numba.config.CACHE_DIR = str(folder := cache_folder())
    try:
        return numba.cfunc(signature, cache=True, **_OPTIONS)(function)
    except Exception:
        # Unpickling a damaged file can raise anything. A real fault is raised again below.
        shutil.rmtree(folder, ignore_errors=True)
        return numba.cfunc(signature, **_OPTIONS)(function)


@functools.cache
def cache_folder() -> Path:
    """Named after all that shapes the code, since Numba notices edits to one file only."""
    digest = hashlib.sha256(repr((TARGET, numba.__version__)).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "onward" / f"kernels-{digest.hexdigest()[:16]}"
