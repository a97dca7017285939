"""Keeps compiled kernels on disk.

Missing ones are compiled by a second process, because LLVM never gives back the 170 MB it needs.
"""

import fcntl
import functools
import hashlib
import json
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import numba
from tqdm import tqdm

from onward_protocol.hub import disk_cache
from onward_worker.kernels.cpu.compiler import Signature, compile_kernel, link
from onward_worker.kernels.cpu.isa import TARGET

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_compiler: subprocess.Popen[str] | None = None
_compiling = threading.Lock()


@functools.cache
def load(kernel: Callable[..., None], signature: Signature) -> int:
    """The address of a C-callable version of the kernel."""
    name = kernel.__name__.lstrip("_")
    identity = disk_cache.key_of(_environment(kernel.__module__), signature)
    compiled = None
    with suppress(OSError):  # A folder that is full or read-only costs only time.
        disk_cache.folder("kernels").mkdir(parents=True, exist_ok=True)
        with (disk_cache.folder("kernels") / f"{name}-{identity}").open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # Of workers that start together, one compiles.
            file.seek(0)
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == hashlib.sha256(content).digest():
                return link(content)
            compiled = _compile(kernel, signature)
            file.truncate(0)
            file.write(hashlib.sha256(compiled).digest() + compiled)
    return link(compiled or _compile(kernel, signature))


def dismiss_compiler() -> None:
    """Otherwise it ends with this process."""
    global _compiler
    if _compiler is not None:
        _compiler.communicate()
        _compiler = None


def _compile(kernel: Callable[..., None], signature: Signature) -> bytes:
    global _compiler
    name = kernel.__name__.lstrip("_")
    tqdm.write(f"onward: compiling the {name} kernel for this processor", sys.stderr)
    with _compiling, suppress(OSError):
        if _compiler is None:
            command, pipe = [sys.executable, "-P", "-m", __package__], subprocess.PIPE
            _compiler = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, text=True, process_group=0
            )
        assert _compiler.stdout is not None
        order = [kernel.__module__, kernel.__name__, signature]
        print(json.dumps(order), file=_compiler.stdin, flush=True)
        if (answer := _compiler.stdout.readline()).endswith("\n"):
            return bytes.fromhex(answer)
        dismiss_compiler()
    return compile_kernel(kernel, signature)  # Here, which shows the fault.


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
