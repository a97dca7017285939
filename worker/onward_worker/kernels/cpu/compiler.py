"""Compiles kernels with Numba, and keeps them on disk."""

import functools
import hashlib
import os
import shutil
import sys
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from tqdm import tqdm

from onward_protocol import forward
from onward_worker.kernels import noise, operands
from onward_worker.kernels.cpu.isa import TARGET

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "_nrt": False}
_HELPER_OPTIONS = {**_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def inline(function: Function) -> Function:
    """A helper of kernels, expanded where it is called."""
    return cast(Function, numba.njit(forceinline=True, **_HELPER_OPTIONS)(function))


def subroutine(function: Function) -> Function:
    """A helper of kernels that is too long to repeat."""
    return cast(Function, numba.njit(**_HELPER_OPTIONS)(function))


@functools.cache
def compile_native(function: Callable[..., None], arguments: tuple[Any, ...]) -> Any:
    """A C-callable version of `function`, with `address` and `ctypes` attributes."""
    signature, name = numba.types.void(*arguments), function.__name__.lstrip("_")
    # A folder each: processes that compile side by side would mix up a shared index.
    folder = _cache_home() / f"{name}-{zlib.crc32(repr(arguments).encode()):08x}"
    seal = folder / "checksum"
    try:
        # Numba would load damaged machine code, and run it.
        intact = seal.is_file() and seal.read_bytes() == _checksum(folder.glob("*/*"))
        if not intact:
            tqdm.write(
                f"onward: compiling the {name} kernel, for this and later starts", sys.stderr
            )
            if folder.exists():
                shutil.rmtree(folder)
        folder.mkdir(parents=True, exist_ok=True)
        seal.touch()  # Where it cannot write, Numba would choose a folder that can go stale.
        numba.config.CACHE_DIR = str(folder)
        compiled = numba.cfunc(signature, cache=True, **_OPTIONS)(function)
        if not compiled.cache_hits:
            seal.write_bytes(_checksum(folder.glob("*/*")))
    except OSError:
        return numba.cfunc(signature, **_OPTIONS)(function)
    return compiled


@functools.cache
def _cache_home() -> Path:
    """Named after all that shapes the code, since Numba notices edits to one file only."""
    constants = (Path(module.__file__ or "") for module in (forward, noise, operands))
    sources = _checksum([*Path(__file__).parent.glob("*.py"), *constants])
    digest = hashlib.sha256(repr((sources, TARGET, numba.__version__, sys.version)).encode())
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "onward" / f"kernels-{digest.hexdigest()[:16]}"


def _checksum(files: Iterable[Path]) -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).digest()
