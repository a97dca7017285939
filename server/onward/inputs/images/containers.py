"""Takes from an image file what its pixels need, so that Pillow never parses the rest.

Pillow inflates every profile and comment, and goes through junk and EXIF tags one by one.
"""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

MAX_PARTS = 16_384
MAX_JPEG_SCANS = 32
"""Each is a pass over the whole image, however few bytes it takes. Encoders write under 20."""
MAX_JPEG_TABLE_BYTES = 256 << 10

_PNG_KEPT = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_JPEG_SCAN, _JPEG_END, _JPEG_EXIF = b"\xff\xda", b"\xff\xd9", b"\xff\xe1"
_JPEG_KEPT = re.compile(rb"\xff[\xc0-\xc2\xc4\xd9-\xdd\xe0\xee]")
"""Frames, tables, scans, and the two markers that name the colour space."""
_JPEG_RARE_FRAME = re.compile(rb"\xff[\xc3\xc5-\xcf]")
_GIF_CONTROL = b"!\xf9\x04"
_EXIF_START = b"Exif\0\0"
_ORIENTATION_TAG = 0x0112
_MAX_EXIF_TAGS = 256


class UnreadableError(Exception):
    """Its text goes on from "the image"."""


class Bare(NamedTuple):
    content: bytes
    exif: bytes

    @property
    def orientation(self) -> int:
        """As in a browser, broken metadata does not spoil the picture."""
        exif = self.exif.removeprefix(_EXIF_START)
        with suppress(KeyError, struct.error):
            order = {b"II": "<", b"MM": ">"}[exif[:2]]
            [start] = struct.unpack_from(f"{order}I", exif, 4)
            [count] = struct.unpack_from(f"{order}H", exif, start)
            for index in range(min(count, _MAX_EXIF_TAGS)):
                tag, value = struct.unpack_from(f"{order}H6xH", exif, start + 2 + 12 * index)
                if tag == _ORIENTATION_TAG and 1 <= value <= 8:
                    return int(value)
        return 1


def bare_png(content: bytes) -> Bare:
    def chunks() -> Iterator[bytes]:
        at = 8
        while chunk := content[at : at + 12 + int.from_bytes(content[at : at + 4], "big")]:
            yield chunk
            at = len(content) if chunk[4:8] == b"IEND" else at + len(chunk)

    parts = _limited(chunks())
    kept = [part for part in parts if part[4:8] in _PNG_KEPT]
    exif = next((part[8:-4] for part in parts if part[4:8] == b"eXIf"), b"")
    return Bare(b"".join([content[:8], *kept]), exif)


def bare_jpeg(content: bytes) -> Bare:
    def segments() -> Iterator[bytes]:
        marker = _JPEG_MARKER.search(content)
        while marker and marker[0] != _JPEG_END:
            start, is_scan = marker.start(), marker[0] == _JPEG_SCAN
            end = start + 2 + max(int.from_bytes(content[start + 2 : start + 4], "big"), 2)
            marker = _JPEG_MARKER.search(content, end)
            if is_scan:
                end = marker.start() if marker else len(content)
            yield content[start:end]
        yield marker[0] if marker else b""

    parts = _limited(segments())
    if any(map(_JPEG_RARE_FRAME.match, parts)):  # Their scans can cost many times as much.
        raise UnreadableError("is an arithmetic, lossless or hierarchical JPEG, which is not read")
    kept = list(filter(_JPEG_KEPT.match, parts))
    if sum(len(part) for part in kept if not part.startswith(_JPEG_SCAN)) > MAX_JPEG_TABLE_BYTES:
        raise UnreadableError(f"has over {MAX_JPEG_TABLE_BYTES >> 10} KiB of JPEG tables")
    bare = b"".join([content[:2], *kept])
    # Not by the parts, in case the decoder divides them in another way.
    if (scans := bare.count(_JPEG_SCAN)) > MAX_JPEG_SCANS:
        raise UnreadableError(f"has {scans} JPEG scans; the limit is {MAX_JPEG_SCANS}")
    exifs = (p[4:] for p in parts if p.startswith(_JPEG_EXIF) and p.startswith(_EXIF_START, 4))
    return Bare(bare, next(exifs, b""))


def bare_webp(content: bytes) -> Bare:
    """It stays whole: libwebp passes over metadata."""

    def chunks() -> Iterator[bytes]:
        at, end = 12, 8 + int.from_bytes(content[4:8], "little")
        while at < min(end, len(content)):
            size = 8 + int.from_bytes(content[at + 4 : at + 8], "little")
            yield content[at : at + size]
            at += size + size % 2

    return Bare(content, next((p[8:] for p in _limited(chunks()) if p[:4] == b"EXIF"), b""))


def bare_gif(content: bytes) -> Bare:
    """From the first frame on it stays whole: Pillow reads no further than that frame."""
    flags = int.from_bytes(content[10:11])
    at = start = 13 + (6 << (flags & 7) if flags & 0x80 else 0)

    def blocks() -> Iterator[bytes]:
        nonlocal at
        while (kind := content[at : at + 1]) not in (b",", b";", b""):
            yield content[at : at + 7]
            if kind == b"!":  # An extension: a label, and pieces up to an empty one.
                at += 2
                while size := int.from_bytes(content[at : at + 1]):
                    yield b""
                    at += 1 + size
            at += 1

    controls = [b for b in _limited(blocks()) if b.startswith(_GIF_CONTROL) and len(b) == 7]
    # Only the transparent colour is kept. For a way of disposal, Pillow would fill a frame at once.
    control = b"".join(_GIF_CONTROL + bytes([b[3] & 1, 0, 0, b[6], 0]) for b in controls[-1:])
    return Bare(content[:start] + control + content[at:], b"")


def _limited(parts: Iterator[bytes]) -> list[bytes]:
    if len(some := list(islice(parts, MAX_PARTS + 1))) > MAX_PARTS:
        raise UnreadableError(f"has over {MAX_PARTS:,} chunks or segments")
    return some
