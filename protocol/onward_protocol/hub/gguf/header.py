"""Reads what precedes the weights in a GGUF file, and trusts none of its numbers.

The `gguf` package's reader takes seconds on a real vocabulary, and has no bound on a damaged file.
"""

import itertools
import math
import mmap
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from onward_protocol.arrays import ceil_div
from onward_protocol.errors import OnwardError
from onward_protocol.hub.gguf.metadata import LENGTH, GgufMetadata, PackedStrings
from onward_protocol.hub.gguf.names import MAGIC

_MAX_HEADER_BYTES = 64 << 20
"""The largest vocabularies take a quarter of it."""
_MAX_ENTRIES = 1 << 16
_MAX_DIMENSIONS = 4
_SCALARS = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<?",
}


class GgufTensor(NamedTuple):
    path: Path
    offset: int
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // weights * size

    @property
    def end(self) -> int:
        return self.offset + self.rows * self.row_bytes

    def read_rows(self, first: int, count: int) -> np.ndarray[Any, np.dtype[np.uint8]]:
        """Their bytes. Unlike a map, a read leaves no pages of the file in this process."""
        start, size = self.offset + first * self.row_bytes, count * self.row_bytes
        try:
            return np.fromfile(self.path, np.uint8, size, offset=start).reshape(
                count, self.row_bytes
            )
        except OSError as error:
            raise OnwardError(f"cannot read {self.path}: {error.strerror}") from None
        except ValueError:
            raise OnwardError(f"{self.path} was cut short while it was loading") from None


def read_headers(paths: Sequence[Path]) -> tuple[GgufMetadata, dict[str, GgufTensor]]:
    """Of all the splits of one model, in order. The first has the metadata."""
    headers = [_read_header(path) for path in paths]
    tensors = {name: tensor for _, own in headers for name, tensor in own.items()}
    total = sum(len(own) for _, own in headers)
    for number, (metadata, _) in enumerate(headers):
        place = (metadata.get("split.no", 0), metadata.get("split.count", 0) or 1)
        if place != (number, len(paths)):
            raise metadata.fault(
                f"it is split {place[0] + 1} of {place[1]}, but its name makes it {number + 1} of "
                f"{len(paths)}: give the splits their names, such as model-00001-of-00002.gguf"
            )
        if len(tensors) < total or metadata.get("split.tensors.count", total) != total:
            raise metadata.fault("its splits do not belong together: their tensors do not add up")
    return headers[0][0], tensors


def _read_header(path: Path) -> tuple[GgufMetadata, dict[str, GgufTensor]]:
    try:
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise OnwardError(f"{path} is not a GGUF file: it does not start as one does")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return _HeaderParser(path, content).parse()
    except OSError as error:
        raise OnwardError(f"cannot read {path}: {error.strerror}") from None


class _HeaderParser:
    def __init__(self, path: Path, content: mmap.mmap) -> None:
        self._path, self._content, self._at = path, content, len(MAGIC)

    def parse(self) -> tuple[GgufMetadata, dict[str, GgufTensor]]:
        if (version := self._number("<I")) not in (2, 3):
            found = f"of version {version}" if version & 0xFFFF else "big-endian"
            raise OnwardError(f"{self._path} is {found}: onward reads little-endian GGUF 2 and 3")
        tensor_count, key_count = self._number("<Q"), self._number("<Q")
        if max(tensor_count, key_count) > _MAX_ENTRIES:
            raise self._damaged(f"it claims {tensor_count} tensors and {key_count} keys")
        values = dict(self._entry() for _ in range(key_count))
        tensors = dict(self._tensor() for _ in range(tensor_count))
        if (len(tensors), len(values)) != (tensor_count, key_count):
            raise self._damaged("a key or a tensor is listed twice")
        metadata = GgufMetadata(self._path, values)
        return metadata, self._place(
            tensors, metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        )

    def _entry(self) -> tuple[str, object]:
        key, kind = self._string(), self._number("<I")
        if kind == GGUFValueType.STRING:
            return key, self._string()
        if kind != GGUFValueType.ARRAY:
            return key, self._number(self._layout(key, kind))
        kind, count = self._number("<I"), self._number("<Q")
        if kind == GGUFValueType.STRING:
            return key, self._strings(count)
        dtype = np.dtype(self._layout(key, kind))
        return key, np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _layout(self, key: str, kind: GGUFValueType) -> str:
        if kind not in _SCALARS:
            raise self._damaged(f"{key!r:.80} has values of the unknown type {kind}")
        return _SCALARS[kind]

    def _tensor(self) -> tuple[str, GgufTensor]:
        name, dimensions = self._string(), self._number("<I")
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise self._damaged(f"{name!r:.80} has {dimensions} dimensions")
        shape = tuple(self._number("<Q") for _ in range(dimensions))[::-1]
        if (kind := self._number("<I")) not in GGML_QUANT_SIZES:
            raise OnwardError(f"{name!r:.80} in {self._path} has the unknown ggml type {kind}")
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise self._damaged(f"{name!r:.80} has shape {shape}, which does not fit its type")
        return name, GgufTensor(self._path, self._number("<Q"), GGMLQuantizationType(kind), shape)

    def _place(self, tensors: dict[str, GgufTensor], alignment: int) -> dict[str, GgufTensor]:
        """They lie end to end, as llama.cpp demands too, so a wrong type or shape shows."""
        if alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged(f"its alignment is {alignment}")
        start = expected = ceil_div(self._at, alignment) * alignment
        placed = {name: own._replace(offset=start + own.offset) for name, own in tensors.items()}
        for name, tensor in sorted(placed.items(), key=lambda pair: pair[1].offset):
            if tensor.offset != expected:
                raise self._damaged(f"{name!r:.80} does not start where the tensor before it ends")
            if tensor.end > len(self._content):
                raise self._damaged(
                    f"{name!r:.80} ends {tensor.end - len(self._content):,} bytes past the end"
                )
            expected = ceil_div(tensor.end, alignment) * alignment
        return placed

    def _strings(self, count: int) -> PackedStrings:
        """Most of the header, so this loop does no more than find their end."""
        at, content, unpack = self._at, self._content, LENGTH.unpack_from
        self._check_room(count * LENGTH.size)
        try:
            for _ in itertools.repeat(None, count):
                at += 8 + unpack(content, at)[0]
        except (struct.error, OverflowError):
            at = len(content) + 1
        return PackedStrings(self._take(at - self._at), count)

    def _string(self) -> str:
        try:
            return self._take(self._number("<Q")).decode()
        except UnicodeDecodeError:
            raise self._damaged(f"the text before byte {self._at} is not UTF-8") from None

    def _number(self, layout: str) -> Any:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))[0]

    def _take(self, size: int) -> bytes:
        self._check_room(size)
        self._at += size
        return self._content[self._at - size : self._at]

    def _check_room(self, size: int) -> None:
        if self._at + size > len(self._content):
            raise self._damaged("its header runs past the end")
        if self._at + size > _MAX_HEADER_BYTES:
            raise self._damaged(f"its header is over {_MAX_HEADER_BYTES >> 20} MiB")

    def _damaged(self, cause: str) -> OnwardError:
        return OnwardError(
            f"cannot read {self._path}, which is cut short or damaged: copy or download it again "
            f"({cause})"
        )
