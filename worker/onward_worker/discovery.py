"""Finds what the files of a folder define, so that a new one needs no entry in a list."""

import importlib
import pkgutil
from collections.abc import Iterator
from types import ModuleType
from typing import Any


def classes_in(package: ModuleType, base: type) -> Iterator[Any]:
    """The subclasses of `base`, in the order of their files' names."""
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        for member in vars(importlib.import_module(module.name)).values():
            is_own = isinstance(member, type) and member.__module__ == module.name
            if is_own and issubclass(member, base) and member is not base:
                yield member
