"""The tokens of recent turns, since a chat sends its whole history again with each new one."""

import hashlib
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable

_MOST_BYTES = 32 << 20
_ENTRY_BYTES = 256
"""Besides its tokens."""


class TurnCache:
    """Safe to use from several threads."""

    def __init__(self, encode_each: Callable[[list[str]], list[list[int]]]) -> None:
        self._encode_each = encode_each
        self._entries = OrderedDict[bytes, "array[int]"]()
        self._size, self._lock = 0, threading.Lock()

    def encode(self, turns: list[str], scope: str) -> list[int]:
        """Scopes share nothing, or a quick answer would tell what another has sent."""
        salt = hashlib.sha256(scope.encode()).digest()
        keys = [hashlib.sha256(salt + turn.encode()).digest() for turn in turns]
        with self._lock:
            found = {key: self._entries[key] for key in keys if key in self._entries}
        new = {key: turn for key, turn in zip(keys, turns, strict=True) if key not in found}
        for key, tokens in zip(new, self._encode_each(list(new.values())), strict=True):
            found[key] = array("i", tokens)
        self._keep(found)
        return array("i", b"".join(found[key] for key in keys)).tolist()

    def _keep(self, used: dict[bytes, "array[int]"]) -> None:
        with self._lock:
            for key, tokens in used.items():
                self._size += 0 if key in self._entries else _weight(tokens)
                self._entries[key] = tokens
                self._entries.move_to_end(key)
            while self._size > _MOST_BYTES:
                self._size -= _weight(self._entries.popitem(last=False)[1])


def _weight(tokens: "array[int]") -> int:
    return _ENTRY_BYTES + tokens.itemsize * len(tokens)
