"""Binds each operation to the current platform's kernel, on first use."""

import functools
import importlib
import os
from collections.abc import Callable, Collection
from importlib import metadata
from types import ModuleType
from typing import Any, Generic, ParamSpec, TypeVar

from onward_protocol.errors import OnwardError
from onward_worker.kernels import platforms
from onward_worker.kernels.adapter import adapt

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
P = ParamSpec("P")
R = TypeVar("R")

OPERATIONS: dict[str, "Operation[Any, Any]"] = {}
_platform: platforms.Platform | None = None
_deterministic = False


def use_platform(platform: platforms.Platform | None, deterministic: bool = False) -> None:
    """Choose this process's platform. None, as at the start, detects it."""
    global _platform, _deterministic
    _platform, _deterministic = platform, deterministic
    _kernel_modules.cache_clear()
    for operation in OPERATIONS.values():
        operation.resolved_in = None


class Operation(Generic[Arguments, Result]):
    """Decorates an operation's portable version, which is its reference and its fallback."""

    def __init__(
        self, portable: Callable[Arguments, Result], dispensable: Collection[str] = ()
    ) -> None:
        self._dispensable = dispensable
        functools.update_wrapper(self, portable)
        self.portable = self._kernel = portable
        self.resolved_in: int | None = None
        OPERATIONS[portable.__name__] = self

    @staticmethod
    def without_needing(*options: str) -> "Callable[[Callable[P, R]], Operation[P, R]]":
        """For an operation with options that a kernel may lack, and still serve every call."""
        return lambda portable: Operation(portable, options)

    @property
    def kernel(self) -> Callable[Arguments, Result]:
        # A forked child inherits neither its parent's threads nor its device context.
        if self.resolved_in != os.getpid():
            self._kernel = self._resolve()
            self.resolved_in = os.getpid()
        return self._kernel

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self.kernel(*args, **kwargs)

    def _resolve(self) -> Callable[Arguments, Result]:
        name = self.portable.__name__
        for module in _kernel_modules(_platform or platforms.detect(), _deterministic):
            kernel = getattr(module, name, None)
            if isinstance(kernel, ModuleType):  # A file that is named after its kernel hides it.
                kernel = getattr(kernel, name, None)
            if callable(kernel):
                try:
                    return adapt(kernel, self.portable, self._dispensable)
                except TypeError as error:
                    platforms.report_unusable(f"{module.__name__}.{name}", error)
        return self.portable


@functools.cache
def _kernel_modules(platform: platforms.Platform, deterministic: bool) -> list[ModuleType]:
    """The first that has an operation provides it."""
    modules = [_deterministic_kernels(platform)] if deterministic else []
    vendors = metadata.entry_points(group="onward.kernels", name=platform.name)
    for name in filter(None, [*(entry.module for entry in vendors), platform.kernels]):
        try:
            modules.append(importlib.import_module(name))
        except Exception as error:
            platforms.report_unusable(f"the kernels in {name}", error)
    return modules


def _deterministic_kernels(platform: platforms.Platform) -> ModuleType:
    if platform.deterministic_kernels is None:
        raise OnwardError(f"the {platform.name} platform has no kernels for --deterministic")
    try:
        return importlib.import_module(platform.deterministic_kernels)
    except ImportError as error:
        raise OnwardError(f"cannot load the kernels for --deterministic: {error}") from error
