"""Binds each operation to the current platform's kernel, on first use."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from onward_worker.kernels import platforms

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

OPERATIONS: dict[str, "Operation[Any, Any]"] = {}
_platform: platforms.Platform | None = None


def use_platform(platform: platforms.Platform | None) -> None:
    """Choose this process's platform. None, as at the start, detects it."""
    global _platform
    _platform = platform
    for operation in OPERATIONS.values():
        operation.resolved_in = None


class Operation(Generic[Arguments, Result]):
    """Decorates an operation's portable version, which is its reference and its fallback."""

    def __init__(self, portable: Callable[Arguments, Result]) -> None:
        functools.update_wrapper(self, portable)
        self.portable = self._kernel = portable
        self.resolved_in: int | None = None
        OPERATIONS[portable.__name__] = self

    @property
    def kernel(self) -> Callable[Arguments, Result]:
        # A forked child inherits neither its parent's threads nor its device context.
        if self.resolved_in != os.getpid():
            module = (_platform or platforms.detect()).kernels
            tuned = importlib.import_module(module) if module else None
            self._kernel = getattr(tuned, self.portable.__name__, self.portable)
            self.resolved_in = os.getpid()
        return self._kernel

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self.kernel(*args, **kwargs)
