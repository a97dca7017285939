"""Keeps compiled kernels on disk.

Missing ones are compiled by a second process, because LLVM never gives back the 170 MB it needs.
"""

import fcntl
import functools
import hashlib
import json
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
from tqdm import tqdm

from onward_protocol.hub import disk_cache
from onward_worker.kernels.cpu.compiler import Signature, compile_kernel
from onward_worker.kernels.cpu.isa import TARGET

_compiler: subprocess.Popen[str] | None = None


@functools.cache
def load(kernel: Callable[..., None], signature: Signature) -> Any:
    """A C-callable version of the kernel, with `address` and `ctypes` attributes."""
    name = kernel.__name__.lstrip("_")
    # A folder each: processes that compile side by side would mix up a shared index.
    identity = repr((_environment(kernel.__module__), signature))
    home = disk_cache.folder("kernels")
    folder = home / f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Where it cannot write, Numba would choose a folder that can go stale.
        with (folder / "checksum").open("a+b") as seal:
            fcntl.flock(seal, fcntl.LOCK_EX)  # Of workers that start together, one compiles.
            seal.seek(0)
            # Numba would load damaged machine code, and run it.
            if seal.read() != _checksum(folder.glob("*/*")):
                tqdm.write(f"onward: compiling the {name} kernel for this processor", sys.stderr)
                for stale in folder.glob("*/*"):
                    stale.unlink()
                _compile_elsewhere(kernel, signature, folder)
                seal.truncate(0)
                seal.write(_checksum(folder.glob("*/*")))
        return compile_kernel(kernel, signature, str(folder))
    except OSError:
        return compile_kernel(kernel, signature, None)


def dismiss_compiler() -> None:
    """Otherwise it ends with this process."""
    global _compiler
    if _compiler is not None:
        _compiler.communicate()
        _compiler = None


def _compile_elsewhere(kernel: Callable[..., None], signature: Signature, folder: Path) -> None:
    global _compiler
    if _compiler is None:
        command, pipe = [sys.executable, "-P", "-m", __package__], subprocess.PIPE
        _compiler = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, process_group=0)
    assert _compiler.stdout is not None
    order = [kernel.__module__, kernel.__name__, signature, str(folder)]
    print(json.dumps(order), file=_compiler.stdin, flush=True)
    if not _compiler.stdout.readline():
        dismiss_compiler()
        raise ChildProcessError  # `load` then compiles it here, which shows the fault.


@functools.cache
def _environment(module: str) -> object:
    """All that shapes a module's kernels: the files and the numbers that it imports."""
    names, numbers = [module], []
    for name in names:
        for key, value in vars(sys.modules[name]).items():
            if isinstance(value, int | float):
                numbers.append((key, value))
            elif isinstance(value, ModuleType):
                if value.__name__.startswith("onward") and value.__name__ not in names:
                    names.append(value.__name__)
            elif (home := str(getattr(value, "__module__", ""))).startswith(str(__package__)):
                names += {home} - set(names)
    sources = _checksum(Path(sys.modules[name].__file__ or "") for name in names)
    return sources, numbers, TARGET, numba.__version__, sys.version


def _checksum(files: Iterable[Path]) -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).digest()
