"""Reads text that arrives in pieces, as if it were all there.

Each method is a generator that yields when it needs more text. A parser written with
`yield from` therefore gives the same result however its input is split, in linear time.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

Result = TypeVar("Result")
Waits: TypeAlias = Generator[None, None, Result]
Sink = Callable[[str], object]

SPACES = " \t\r\n"


def discard(_: str) -> None:
    """The sink for text that means nothing."""


class Scanner:
    def __init__(self) -> None:
        self._text, self._at, self._last = "", 0, False
        self._captured: list[str] | None = None
        self._uncaptured = 0

    def add(self, text: str, last: bool) -> None:
        if self._captured is not None:
            self._captured.append(self._text[self._uncaptured : self._at])
            self._uncaptured = 0
        self._text, self._at, self._last = self._text[self._at :] + text, 0, last

    def start_capture(self) -> None:
        self._captured, self._uncaptured = [], self._at

    def end_capture(self) -> str:
        """All that was consumed since `start_capture`."""
        pieces, self._captured = self._captured or [], None
        return "".join([*pieces, self._text[self._uncaptured : self._at]])

    def unread(self, text: str) -> None:
        """Makes this text come next. Not while capturing."""
        self._text, self._at = text + self._text[self._at :], 0

    def take(self, *options: str) -> Waits[str]:
        """Consumes and returns the first of `options` that comes next, or else ""."""
        for option in options:
            while not self._last and self._may_become(option):
                yield
            if self._text.startswith(option, self._at):
                self._at += len(option)
                return option
        return ""

    def spaces(self, sink: Sink) -> Waits[str]:
        return self._up_to(f"[^{SPACES}]", sink)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Waits[str]:
        """Consumes and returns the next marker, or "" at the end. `sink` gets what precedes it."""
        starts = f"[{re.escape(''.join(marker[0] for marker in markers))}]"
        while (yield from self._up_to(starts, sink)):
            if marker := (yield from self.take(*markers)):
                return marker
            yield from self._character(sink)
        return ""

    def before(self, markers: tuple[str, ...], sink: Sink) -> Waits[str]:
        """Like `until`, but the marker is not consumed."""
        marker = yield from self.until(markers, sink)
        self._at -= len(marker)
        return marker

    def rest(self, sink: Sink) -> Waits[str]:
        return self._up_to("(?!)", sink)

    def through_brace(self, sink: Sink) -> Waits[str]:
        """Reads JSON through its next brace outside a string, and returns that brace.

        Returns "" at the end of the text, and before a tag, which no JSON can hold.
        """
        while (found := (yield from self._up_to('[{}"<]', sink))) not in ("", "<"):
            yield from self._character(sink)
            if found != '"':
                return found
            while (yield from self._up_to(r'["\\]', sink)) == "\\":
                yield from self._character(sink)
                yield from self._character(sink)
            yield from self._character(sink)
        return ""

    def close_braces(self, depth: int, sink: Sink) -> Waits[None]:
        """Reads JSON to the end of `depth` open objects."""
        while depth and (brace := (yield from self.through_brace(sink))):
            depth += 1 if brace == "{" else -1

    def _may_become(self, option: str) -> bool:
        ahead = self._text[self._at : self._at + len(option)]
        return ahead != option and option.startswith(ahead)

    def _up_to(self, characters: str, sink: Sink) -> Waits[str]:
        """Stops before the next character of this class, and returns it, or "" at the end."""
        search = re.compile(characters).search
        while True:
            found = search(self._text, self._at)
            end = found.start() if found else len(self._text)
            if end > self._at:
                sink(self._text[self._at : end])
                self._at = end
            if found or self._last:
                return self._text[end : end + 1]
            yield

    def _character(self, sink: Sink) -> Waits[None]:
        while self._at == len(self._text) and not self._last:
            yield
        character = self._text[self._at : self._at + 1]
        self._at += len(character)
        sink(character)
