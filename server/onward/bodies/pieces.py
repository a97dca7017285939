"""Parses JSON of many values piece by piece, since the parser holds the GIL until it is done.

The text is cut at commas. Each piece is parsed inside the brackets that are open around it.
"""

import re
import secrets
from itertools import pairwise
from typing import Any

import numpy as np
from pydantic_core import from_json

_PIECE_BYTES = 1 << 16
_BRACKET = re.compile(rb"[][{}]")
_EARLIER = secrets.token_hex()
"""The key of an object's first member in a piece, which stands for all that came before."""
_OPENERS = {ord("["): b"[", ord("{"): b'{"%b":' % _EARLIER.encode()}
_CLOSERS = {ord("["): b"]", ord("{"): b"}"}


def from_json_in_pieces(text: bytes | bytearray, *, allow_inf_nan: bool) -> Any:
    """Gives what `from_json` does, or raises ValueError as it does."""
    bare, start = _blank_strings(text), 0
    opened: list[int] = []
    containers: dict[int, Any] = {}  # By the place of their opening bracket.
    while start < len(text):
        end = found if (found := bare.find(b",", start + _PIECE_BYTES)) > 0 else len(text)
        before = opened.copy()
        for bracket in _BRACKET.finditer(bare, start, end):
            if bracket[0] in b"[{":
                opened.append(bracket.start())
            elif opened:
                opened.pop()
            else:
                break  # The parser will object.
        head = b"".join(_OPENERS[bare[place]] for place in before) + (b"0" if start else b"")
        tail = b"".join(_CLOSERS[bare[place]] for place in reversed(opened) if end < len(text))
        try:
            if bare[start:end].rstrip().endswith((b"[", b"{")):
                raise ValueError("expected value")
            piece = from_json(head + text[start:end] + tail, allow_inf_nan=allow_inf_nan)
        except ValueError as error:
            cause = str(error).partition(" at line")[0]
            raise ValueError(f"{cause} between bytes {start} and {end}") from None
        if not start:
            whole = piece
            containers = dict.fromkeys(opened[:1], whole)
        for place in before:
            piece = _join(containers[place], piece)
        for outer, place in pairwise(opened):
            if place not in containers:
                last = -1 if bare[outer] == ord("[") else _key_before(text, bare, place)
                containers[place] = containers[outer][last]
        start = end
    return whole


def _blank_strings(text: bytes | bytearray) -> bytes:
    """With zeros between each string's quotes."""
    codes = np.frombuffer(text.replace(rb"\\", b"__").replace(rb"\"", b"__"), np.uint8)
    is_quote = codes == ord('"')
    blanked: bytes = (codes * (is_quote | ~np.logical_xor.accumulate(is_quote))).tobytes()
    return blanked


def _join(container: Any, more: Any) -> Any:
    """Returns what the piece adds to the container's last member."""
    if isinstance(container, list):
        container += more[1:]
        return more[0]
    first = more.pop(_EARLIER)
    container |= more
    return first


def _key_before(text: bytes | bytearray, bare: bytes, place: int) -> Any:
    end = bare.rindex(b'"', 0, place)
    return from_json(text[bare.rindex(b'"', 0, end) : end + 1])
