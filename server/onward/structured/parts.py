"""What a stretch of generated text adds to the output."""

import secrets
from dataclasses import dataclass, field

from onward.structured.scanner import SPACES, Sink


@dataclass(slots=True)
class CallPiece:
    index: int
    id: str | None
    name: str | None
    """Like `id`, only in the first piece of a call."""
    arguments: str


@dataclass(slots=True)
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPiece] = field(default_factory=list)
    """At most one piece of each call."""


class Prose:
    """Text whose trailing whitespace is held back, since a marker may follow it."""

    def __init__(self) -> None:
        self.is_blank = True
        self._ready: list[str] = []
        self._held: list[str] = []

    def write(self, text: str) -> None:
        if words := text.rstrip(SPACES):
            self.is_blank = False
            self.keep_whitespace()
            self._ready.append(words)
        self._held.append(text[len(words) :])

    def keep_whitespace(self) -> None:
        self._ready += self._held
        self._held = []

    def collect(self) -> str:
        text, self._ready = "".join(self._ready), []
        return text


class CallCollector:
    def __init__(self) -> None:
        self.count = 0
        self._pieces: list[tuple[CallPiece, list[str]]] = []

    def begin(self, name: str) -> Sink:
        """Returns the sink for the arguments of a new call."""
        self._pieces.append((CallPiece(self.count, f"call_{secrets.token_hex(12)}", name, ""), []))
        self.count += 1
        return self._write

    def collect(self) -> list[CallPiece]:
        pieces, self._pieces = self._pieces, []
        for piece, arguments in pieces:
            piece.arguments = "".join(arguments)
        return [piece for piece, _ in pieces]

    def _write(self, arguments: str) -> None:
        if not self._pieces:
            self._pieces.append((CallPiece(self.count - 1, None, None, ""), []))
        self._pieces[-1][1].append(arguments)
