"""Fits a kernel to an operation whose signature differs from its own."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def adapt(kernel: Callable[..., Any], portable: Function, dispensable: Collection[str]) -> Function:
    """The kernel may ask, by name, for any of the operation's arguments and any of their fields.

    An option is an argument or a field with a default. A call that sets one which the kernel lacks
    goes to the portable version, unless it is `dispensable`.
    """
    offered = inspect.signature(portable).parameters
    try:
        wanted = inspect.signature(kernel).parameters
    except ValueError:  # A compiled function that does not describe itself.
        return cast(Function, kernel)
    fields = {
        field.name: (name, field.default)
        for name, parameter in offered.items()
        if dataclasses.is_dataclass(parameter.annotation)
        for field in dataclasses.fields(parameter.annotation)
        if field.name not in offered
    }
    names = [name for name in wanted if name in offered or name in fields]
    if names == list(offered) or any(p.kind is p.VAR_POSITIONAL for p in wanted.values()):
        return cast(Function, kernel)
    if unknown := [n for n, p in wanted.items() if n not in names and p.default is p.empty]:
        raise TypeError(f"the operation has nothing called {', '.join(unknown)}")
    defaults = {name: p.default for name, p in offered.items() if p.default is not p.empty}
    options = defaults | {
        name: default
        for name, (owner, default) in fields.items()
        if default is not dataclasses.MISSING and owner not in names
    }
    lacking = {n: v for n, v in options.items() if n not in names and n not in dispensable}

    @functools.wraps(kernel)
    def adapter(*args: Any, **kwargs: Any) -> Any:
        given = defaults | dict(zip(offered, args, strict=False)) | kwargs

        def value(name: str) -> Any:
            return getattr(given[fields[name][0]], name) if name in fields else given[name]

        if any(value(name) != default for name, default in lacking.items()):
            return portable(*args, **kwargs)
        return kernel(**{name: value(name) for name in names})

    return cast(Function, adapter)
