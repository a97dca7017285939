"""Finds what the files of a package define, so that a new one needs no entry in a list."""

import importlib
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any


def classes_in(package: str, base: type) -> Iterator[Any]:
    """The subclasses of `base`, in the order of their files' names."""
    for _, member in _definitions(package):
        if isinstance(member, type) and issubclass(member, base) and member is not base:
            yield member


def exports_of(package: str, *, but: str) -> Callable[[str], Any]:
    """A `__getattr__` for the package, which gives whatever its files define, by name."""
    members = dict(_definitions(package, but))

    def find(name: str) -> Any:
        if name not in members or name.startswith("_"):
            raise AttributeError(f"{package} has no {name}")
        return members[name]

    return find


def _definitions(package: str, but: str = "") -> Iterator[tuple[str, Any]]:
    for file in pkgutil.iter_modules(sys.modules[package].__path__):
        if file.name != but:
            module = importlib.import_module(f"{package}.{file.name}")
            for name, member in vars(module).items():
                if getattr(member, "__module__", None) == module.__name__:
                    yield name, member
