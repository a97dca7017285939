"""Fits a kernel to an operation whose signature differs from its own."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_HINTS = frozenset({"input_sizes"})
"""Options that only help a kernel to round, so one that lacks them still runs."""


def adapt(kernel: Callable[..., Any], portable: Function) -> Function:
    """The kernel may ask, by name, for any of the operation's arguments and any of their fields.

    A call that sets an option which the kernel lacks goes to the portable version.
    """
    signature = inspect.signature(portable)
    offered = signature.parameters
    try:
        wanted = inspect.signature(kernel).parameters
    except ValueError:  # A compiled function that does not describe itself.
        return cast(Function, kernel)
    owners = {
        field.name: name
        for name, parameter in offered.items()
        if dataclasses.is_dataclass(parameter.annotation)
        for field in dataclasses.fields(parameter.annotation)
        if field.name not in offered
    }
    names = [name for name in wanted if name in offered or name in owners]
    if names == list(offered) or any(p.kind is p.VAR_POSITIONAL for p in wanted.values()):
        return cast(Function, kernel)
    if unknown := [n for n, p in wanted.items() if n not in names and p.default is p.empty]:
        raise TypeError(f"the operation has nothing called {', '.join(unknown)}")
    options = (p for p in offered.values() if p.default is not p.empty and p.name not in _HINTS)
    lacking = [option for option in options if option.name not in names]

    @functools.wraps(kernel)
    def adapter(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        if any(given[option.name] != option.default for option in lacking):
            return portable(*args, **kwargs)
        return kernel(
            **{n: getattr(given[owners[n]], n) if n in owners else given[n] for n in names}
        )

    return cast(Function, adapter)
