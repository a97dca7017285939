"""One codec for every message and both transports, derived from the dataclasses' fields.

A message is a msgpack header and a payload. The header holds the version, the scalars, and each
array's offset and shape. The payload holds the arrays, aligned, and is viewed without copying.
"""

import dataclasses
import math
import types
import typing
import zlib
from collections.abc import Callable
from enum import Enum
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import msgpack
import numpy as np
from numpy.typing import NDArray

from onward_protocol.arrays import Indexing, aligned
from onward_protocol.errors import ProtocolError

REVISION = 1
"""Raise this when a field changes its meaning. Changes of name or type are noticed anyway."""

MAX_FRAME_BYTES = 64 << 20
"""The largest payload that a worker accepts."""

_WIDEST_ELEMENT = 8

Message = TypeVar("Message")
Buffer = bytes | bytearray | memoryview


class Payload:
    """The arrays of one message, placed but not yet written."""

    def __init__(self) -> None:
        self.size = 0
        self._arrays: list[tuple[int, NDArray[Any]]] = []

    def place(self, array: NDArray[Any]) -> int:
        offset = self.size
        self._arrays.append((offset, array))
        self.size = aligned(offset + array.nbytes)
        return offset

    def write(self, buffer: bytearray | memoryview) -> None:
        for offset, array in self._arrays:
            np.ndarray(array.shape, array.dtype, buffer, offset)[...] = array

    def to_bytes(self) -> memoryview:
        buffer = np.zeros(self.size, np.uint8).data  # NumPy asks for huge pages, if it is large.
        self.write(buffer)
        return buffer


def adopt(frame: Buffer) -> memoryview:
    """A received payload, copied only if its arrays would not be aligned and writable."""
    raw = np.frombuffer(frame, np.uint8)
    is_usable = raw.flags.writeable and raw.ctypes.data % _WIDEST_ELEMENT == 0
    return (raw if is_usable else raw.copy()).data


class _Field(NamedTuple):
    schema: str
    pack: Callable[[Any, Payload], Any]
    unpack: Callable[[Any, Buffer], Any]


class Codec(Generic[Message]):
    """Encodes and decodes the message types that may travel in one direction of a channel."""

    def __init__(self, *kinds: type[Message]) -> None:
        self._fields = {kind.__name__: _derive(kind, kind.__name__) for kind in kinds}
        schema = " ".join(field.schema for field in self._fields.values())
        self.version = f"{REVISION}.{zlib.crc32(schema.encode()):08x}"

    def encode(self, message: Message) -> tuple[bytes, Payload]:
        kind, payload = type(message).__name__, Payload()
        values = self._fields[kind].pack(message, payload)
        return msgpack.packb((self.version, kind, values)), payload

    def to_frames(self, message: Message) -> list[Buffer]:
        header, payload = self.encode(message)
        return [header, payload.to_bytes()]

    def decode(self, header: Buffer, payload: Buffer) -> Message:
        try:
            version, kind, values = msgpack.unpackb(header)
            if version != self.version:
                raise ProtocolError(f"protocol version {version!r:.40} is not {self.version!r}")
            message: Message = self._fields[kind].unpack(values, payload)
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise ProtocolError(f"malformed message header: {error!r:.200}") from error
        return message


def _derive(kind: Any, path: str) -> _Field:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated and isinstance(arguments[1], Indexing):
        return _derive(arguments[0], path)
    if origin is Annotated:
        return _array(np.dtype(arguments[1]), arguments[2], path)
    if origin in (typing.Union, types.UnionType) and arguments[1:] == (types.NoneType,):
        return _optional(_derive(arguments[0], path))
    if origin is tuple:
        return _tuple(_derive(arguments[0], path))
    if dataclasses.is_dataclass(kind):
        return _group(kind, path)
    if kind is bytes:
        return _bytes(path)
    if kind in (int, float, bool, str):
        return _scalar(kind, path)
    if issubclass(kind, Enum):
        schema = f"{path}:{list(kind)}"
        return _Field(schema, lambda value, _: kind(value).value, lambda value, _: kind(value))
    raise TypeError(f"{path} has a type that cannot travel: {kind}")


def _scalar(kind: type, path: str) -> _Field:
    def unpack(value: Any, _: Buffer) -> Any:
        if type(value) is not kind:
            raise ProtocolError(f"{path} must be {kind.__name__}, not {type(value).__name__}")
        return value

    return _Field(f"{path}:{kind.__name__}", lambda value, _: kind(value), unpack)


def _array(dtype: np.dtype[Any], rank: int, path: str) -> _Field:
    itemsize = dtype.itemsize

    def pack(array: Any, payload: Payload) -> tuple[int, ...]:
        if not isinstance(array, np.ndarray) or array.dtype != dtype or array.ndim != rank:
            raise ProtocolError(f"{path} must be a {rank}-dimensional {dtype} array")
        return (payload.place(array), *array.shape)

    def unpack(place: list[int], payload: Buffer) -> NDArray[Any]:
        offset, *shape = place
        if len(shape) != rank or min(place) < 0 or offset % itemsize:
            raise ProtocolError(f"{path} has a malformed offset or shape")
        # NumPy makes this check too, but in integers that can overflow.
        if offset + math.prod(shape) * itemsize > len(payload):
            raise ProtocolError(f"message is truncated: {path} lies outside it")
        return np.ndarray(shape, dtype, payload, offset)

    return _Field(f"{path}:{dtype}[{rank}]", pack, unpack)


def _bytes(path: str) -> _Field:
    """They may be long, so they travel in the payload."""
    array = _array(np.dtype(np.uint8), 1, path)
    return _Field(
        f"{path}:bytes",
        lambda value, payload: array.pack(np.frombuffer(value, np.uint8), payload),
        lambda place, payload: array.unpack(place, payload).tobytes(),
    )


def _optional(field: _Field) -> _Field:
    return _Field(
        f"{field.schema}?",
        lambda value, payload: None if value is None else field.pack(value, payload),
        lambda value, payload: None if value is None else field.unpack(value, payload),
    )


def _tuple(field: _Field) -> _Field:
    return _Field(
        f"{field.schema}*",
        lambda values, payload: [field.pack(value, payload) for value in values],
        lambda values, payload: tuple(field.unpack(value, payload) for value in values),
    )


def _group(kind: Any, path: str) -> _Field:
    hints = typing.get_type_hints(kind, include_extras=True)
    fields = {name: _derive(hint, f"{path}.{name}") for name, hint in hints.items()}
    packers = [(name, field.pack) for name, field in fields.items()]
    unpackers = [field.unpack for field in fields.values()]
    return _Field(
        f"{path}({','.join(field.schema for field in fields.values())})",
        lambda group, payload: [pack(getattr(group, name), payload) for name, pack in packers],
        lambda values, payload: kind(
            *[unpack(value, payload) for unpack, value in zip(unpackers, values, strict=True)]
        ),
    )
