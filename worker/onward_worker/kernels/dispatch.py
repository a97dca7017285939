"""Binds each operation to the current platform's kernel, on first use.

The first module that has a kernel for it provides it: the platform's `--deterministic` one, a
plug-in, or the platform's own. Otherwise the portable version runs.
"""

import dataclasses
import difflib
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Collection
from importlib import metadata
from types import ModuleType
from typing import Any, Generic, ParamSpec, TypeVar

from onward_protocol.errors import OnwardError
from onward_worker.kernels import platforms

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
P = ParamSpec("P")
R = TypeVar("R")
Kernel = Callable[..., Any]

OPERATIONS: dict[str, "Operation[Any, Any]"] = {}
_registered: dict[str, dict[str, Kernel]] = {}
"""By module, and then by operation."""
_platform: platforms.Platform | None = None
_deterministic = False


class RegistrationError(OnwardError):
    """A kernel is registered for an operation that does not exist, or that it does not fit."""


def use_platform(platform: platforms.Platform | None, deterministic: bool = False) -> None:
    """Choose this process's platform. None, as at the start, detects it."""
    global _platform, _deterministic
    _platform, _deterministic = platform, deterministic
    _load_kernels.cache_clear()
    for operation in OPERATIONS.values():
        operation.resolved_in = None


def register(module: str, /, *kernels: Kernel, **renamed: Kernel) -> None:
    """Declares kernels of a module: `register(__name__, attention, swiglu=fused_gate)`.

    A module that calls this is not searched for others.
    """
    table = _registered.setdefault(module, {})
    for name, kernel in ({kernel.__name__: kernel for kernel in kernels} | renamed).items():
        if name not in OPERATIONS:
            hint = "".join(f"; did you mean {near}?" for near in _near_misses(name, OPERATIONS))
            raise RegistrationError(f"{module} registers {name}, which is no operation{hint}")
        try:
            table[name] = OPERATIONS[name].adapt(kernel)
        except TypeError as error:
            raise RegistrationError(f"{module} cannot register {name}: {error}") from error


class Operation(Generic[Arguments, Result]):
    """Decorates an operation's portable version, which is its reference and its fallback."""

    def __init__(
        self, portable: Callable[Arguments, Result], dispensable: Collection[str] = ()
    ) -> None:
        functools.update_wrapper(self, portable)
        self.portable = self._kernel = portable
        self.resolved_in: int | None = None
        self._dispensable, self._is_recordable = dispensable, False
        self._provider: str | None = None
        OPERATIONS[portable.__name__] = self

    @staticmethod
    def without_needing(*options: str) -> "Callable[[Callable[P, R]], Operation[P, R]]":
        """For an operation with options that a kernel may lack, and still serve every call."""
        return lambda portable: Operation(portable, options)

    @property
    def kernel(self) -> Callable[Arguments, Result]:
        # A forked child inherits neither its parent's threads nor its device context.
        if self.resolved_in != os.getpid():
            self._resolve()
        return self._kernel

    @property
    def is_recordable(self) -> bool:
        """Whether the platform records steps, and no plug-in has replaced its kernel for this."""
        if self.resolved_in != os.getpid():
            self._resolve()
        return self._is_recordable

    @property
    def provider(self) -> str | None:
        """The plug-in whose kernel runs, or None for one of onward's own."""
        if self.resolved_in != os.getpid():
            self._resolve()
        return self._provider

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self.kernel(*args, **kwargs)

    def _resolve(self) -> None:
        name, platform = self.portable.__name__, _platform or platforms.detect()
        tables = _load_kernels(platform, _deterministic)
        module = next((module for module, table in tables.items() if name in table), None)
        self._kernel = self.portable if module is None else tables[module][name]
        self._is_recordable = platform.recorded and module == platform.kernels
        is_own = module is None or module.startswith(f"{__package__}.")
        self._provider = None if is_own else module
        self.resolved_in = os.getpid()

    def adapt(self, kernel: Kernel) -> Kernel:
        """The kernel may ask, by name, for any of the arguments and any of their fields.

        An option is an argument or a field with a default. A call that sets one which the kernel
        lacks goes to the portable version, unless the option is dispensable, or the field's
        `is_implied` says that its value means the same as its default.
        """
        offered = inspect.signature(self.portable).parameters
        try:
            wanted = inspect.signature(kernel).parameters
        except ValueError:  # A compiled function that does not describe itself.
            return kernel
        fields = {
            field.name: (name, field)
            for name, parameter in offered.items()
            if dataclasses.is_dataclass(parameter.annotation)
            for field in dataclasses.fields(parameter.annotation)
            if field.name not in offered
        }
        names = [name for name in wanted if name in offered or name in fields]
        if names == list(offered) or any(p.kind is p.VAR_POSITIONAL for p in wanted.values()):
            return kernel
        if unknown := [n for n, p in wanted.items() if n not in names and p.default is p.empty]:
            raise TypeError(f"the operation has nothing called {', '.join(unknown)}")
        defaults = {name: p.default for name, p in offered.items() if p.default is not p.empty}
        options = defaults | {
            name: field.default
            for name, (owner, field) in fields.items()
            if field.default is not dataclasses.MISSING and owner not in names
        }
        lacking = {
            n: v for n, v in options.items() if n not in names and n not in self._dispensable
        }

        @functools.wraps(kernel)
        def adapter(*args: Any, **kwargs: Any) -> Any:
            given = defaults | dict(zip(offered, args, strict=False)) | kwargs

            def value(name: str) -> Any:
                return getattr(given[fields[name][0]], name) if name in fields else given[name]

            def is_implied(name: str) -> bool:
                test = name in fields and fields[name][1].metadata.get("is_implied")
                return bool(test and test(given[fields[name][0]]))

            if any(value(n) != default and not is_implied(n) for n, default in lacking.items()):
                return self.portable(*args, **kwargs)
            return kernel(**{name: value(name) for name in names})

        return adapter


@functools.cache
def _load_kernels(
    platform: platforms.Platform, deterministic: bool
) -> dict[str, dict[str, Kernel]]:
    """By module, in order of precedence."""
    modules = [_import_deterministic(platform)] if deterministic else []
    vendors = metadata.entry_points(group="onward.kernels", name=platform.name)
    for name in filter(None, [*(entry.module for entry in vendors), platform.kernels]):
        try:
            modules.append(importlib.import_module(name))
        except Exception as error:
            if _is_misnamed(name, error):
                raise
            platforms.report_unusable(f"the kernels in {name}", error)
    return {m.__name__: _registered.get(m.__name__) or _find_by_name(m) for m in modules}


def _is_misnamed(module: str, error: Exception) -> bool:
    """A missing library, or a vendor's broken code, only costs speed. A wrong name is a bug."""
    if isinstance(error, ImportError):
        return all(name.startswith("onward_worker.") for name in (module, error.name or ""))
    return isinstance(error, RegistrationError)


def _import_deterministic(platform: platforms.Platform) -> ModuleType:
    if platform.deterministic_kernels is None:
        raise OnwardError(f"the {platform.name} platform has no kernels for --deterministic")
    try:
        return importlib.import_module(platform.deterministic_kernels)
    except ImportError as error:
        raise OnwardError(f"cannot load the kernels for --deterministic: {error}") from error


def _find_by_name(module: ModuleType) -> dict[str, Kernel]:
    """Of a plug-in that registers nothing: its functions that are named after operations."""
    table, absent = {}, []
    for name, operation in OPERATIONS.items():
        kernel = getattr(module, name, None)
        if isinstance(kernel, ModuleType):  # A file that is named after its kernel hides it.
            kernel = getattr(kernel, name, None)
        if not callable(kernel):
            absent.append(name)
            continue
        try:
            table[name] = operation.adapt(kernel)
        except TypeError as error:
            platforms.report_unusable(f"{module.__name__}.{name}", error)
    for name, member in vars(module).items():
        if inspect.isroutine(member) and name not in OPERATIONS and not name.startswith("_"):
            for near in _near_misses(name, absent):
                fact = f"{module.__name__}.{name} is named after no operation"
                print(f"onward: {fact}; did you mean {near}?", file=sys.stderr)
    return table


def _near_misses(name: str, operations: Collection[str]) -> list[str]:
    return difflib.get_close_matches(name, operations, n=1, cutoff=0.8)
