"""The keys and values of a GGUF file, with their types checked as they are read."""

import itertools
import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from onward_protocol.errors import OnwardError

LENGTH = struct.Struct("<Q")
"""Before each string."""

_Scalar = TypeVar("_Scalar", bool, int, float, str)


class PackedStrings(NamedTuple):
    """As the file has them. Only a process that needs the tokenizer pays to decode them."""

    content: bytes
    size: int

    def decode(self) -> list[str]:
        content, unpack, strings, end = self.content, LENGTH.unpack_from, [], 0
        for _ in itertools.repeat(None, self.size):
            start = end + 8
            end = start + unpack(content, end)[0]
            strings.append(content[start:end].decode())
        return strings


class GgufMetadata:
    def __init__(self, path: Path, values: Mapping[str, Any], prefix: str = "") -> None:
        self._path, self._values, self._prefix = path, values, prefix
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._values

    def section(self, name: str) -> "GgufMetadata":
        """Its keys are given without `name` and the dot."""
        return GgufMetadata(self._path, self._values, f"{self._prefix}{name}.")

    def keys(self) -> list[str]:
        own = (key for key in self._values if key.startswith(self._prefix))
        return [key.removeprefix(self._prefix) for key in own]

    def get(self, key: str, default: _Scalar) -> _Scalar:
        return self.require(key, type(default)) if key in self else default

    def require(self, key: str, kind: type[_Scalar]) -> _Scalar:
        """An array will do if it has the same value for every layer."""
        if isinstance(value := self._take(key), np.ndarray):
            if len(values := np.unique(value)) != 1:
                raise self.unsupported(key, "it must be the same in every layer")
            value = values.item()
        if kind is float and type(value) is int:
            value = float(value)
        if not isinstance(value, kind) or (isinstance(value, float) and not math.isfinite(value)):
            raise self.unsupported(
                key, f"it must be a {'finite ' * (kind is float)}{kind.__name__}"
            )
        return value

    def is_array(self, key: str) -> bool:
        return isinstance(self._values.get(self._prefix + key), np.ndarray)

    def numbers(self, key: str, size: int | None = None) -> list[Any]:
        values = self._take(key)
        if not isinstance(values, np.ndarray) or size not in (None, len(values)):
            raise self.unsupported(key, f"it must be an array of {size or 'some'} numbers")
        return list(values.tolist())

    def count_strings(self, key: str) -> int:
        return self._packed(key).size

    def strings(self, key: str) -> list[str]:
        try:
            return self._packed(key).decode()
        except UnicodeDecodeError as error:
            raise self.unsupported(key, f"{error.object!r:.80} is not UTF-8") from None

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def refuse_unread(self) -> None:
        """A key that nothing has read might change the model's meaning, unless it is zero."""
        for key in sorted(set(self.keys()) - self._read):
            if not isinstance(value := self._take(key), int | float) or value:
                raise self.unsupported(key, "onward cannot honour it")

    def unsupported(self, key: str, why: str) -> OnwardError:
        value = self._values.get(name := self._prefix + key)
        shown = f" = {value!r:.80}" if isinstance(value, str | int | float) else ""
        name = name if name.isprintable() else repr(name)
        return OnwardError(f"{name:.120}{shown} in {self._path} is not supported: {why}")

    def fault(self, cause: str) -> OnwardError:
        return OnwardError(f"cannot load {self._path}: {cause}")

    def _packed(self, key: str) -> PackedStrings:
        if not isinstance(strings := self._take(key), PackedStrings):
            raise self.unsupported(key, "it must be an array of strings")
        return strings

    def _take(self, key: str) -> Any:
        if key not in self:
            raise self.fault(f"it has no {self._prefix}{key}")
        self._read.add(key)
        return self._values[self._prefix + key]
