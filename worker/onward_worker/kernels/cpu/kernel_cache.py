"""Keeps compiled kernels on disk.

Missing ones are compiled by a second process, because LLVM never gives back the 170 MB it needs.
"""

import functools
import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
from tqdm import tqdm

from onward_worker.kernels.cpu.compiler import Signature, compile_kernel
from onward_worker.kernels.cpu.isa import TARGET

_compiler: subprocess.Popen[str] | None = None


@functools.cache
def load(kernel: Callable[..., None], signature: Signature) -> Any:
    """A C-callable version of the kernel, with `address` and `ctypes` attributes."""
    name, source = kernel.__name__.lstrip("_"), Path(kernel.__code__.co_filename)
    # A folder each: processes that compile side by side would mix up a shared index.
    identity = repr((_environment(kernel.__module__), signature, source, source.stat().st_mtime_ns))
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onward" / "kernels"
    folder = home / f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    seal = folder / "checksum"
    try:
        # Numba would load damaged machine code, and run it.
        if not seal.is_file() or seal.read_bytes() != _checksum(folder.glob("*/*")):
            tqdm.write(f"onward: compiling the {name} kernel for this processor", sys.stderr)
            if folder.exists():
                shutil.rmtree(folder)
            folder.mkdir(parents=True, exist_ok=True)
            _compile_elsewhere(kernel, signature, folder)
            seal.write_bytes(_checksum(folder.glob("*/*")))
        seal.touch()  # Where it cannot write, Numba would choose a folder that can go stale.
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
    """All else that shapes a module's kernels. Numba notices edits to their own file only."""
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
