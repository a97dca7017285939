"""Turns a stream of tokens into a stream of text, in time linear in its length."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Holds back an incomplete character, and whatever may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str] = (), *, include_stop: bool = False) -> None:
        self.stops = stops
        self.stopped = False
        self.length = 0
        """Characters decoded so far, whether released or held."""
        self._include_stop = include_stop
        self._undecoded = b""
        self._held = ""

    def add(self, token_bytes: bytes, *, last: bool = False) -> str:
        """The text that is now safe to send. Add nothing more once `stopped`."""
        pending = self._undecoded + token_bytes
        text, used = codecs.utf_8_decode(pending, "replace", last)
        self._undecoded = pending[used:]
        self.length += len(text)
        text, self._held = self._held + text, ""
        if not self.stops:
            return text
        if matches := [(at, len(stop)) for stop in self.stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            start, length = min(matches)
            return text[: start + length * self._include_stop]
        end = len(text) if last else min(_unfinished_match(text, stop) for stop in self.stops)
        self._held = text[end:]
        return text[:end]


def _unfinished_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    start = text.find(stop[0])
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
