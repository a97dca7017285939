"""The logprobs of generated tokens and of a prompt's, and compact ways to keep them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgpack
import numpy as np

from onward_protocol.forward import ForwardOutput
from onward_protocol.sampling import Logprobs

LOWEST_LOGPROB = -9999.0
"""Stands for minus infinity, which JSON lacks."""


class Score(NamedTuple):
    logprob: float
    top: list[tuple[int, float]]
    """The likeliest tokens at this position, with their logprobs."""


def read_score(output: ForwardOutput, row: int, alternatives: int) -> Score:
    logprobs = output.logprobs
    assert logprobs is not None
    tokens = logprobs.top_tokens[row, :alternatives].tolist()
    values = [max(v, LOWEST_LOGPROB) for v in logprobs.top_logprobs[row, :alternatives].tolist()]
    chosen = max(logprobs.chosen.item(row), LOWEST_LOGPROB)
    return Score(chosen, list(zip(tokens, values, strict=True)))


class ScoredToken(NamedTuple):
    token: bytes
    offset: int
    """Where it starts in the choice's text, in characters."""
    logprob: float | None
    """None for a prompt's first token, which nothing predicts."""
    top: list[tuple[bytes, float]]


class PackedLogprobs:
    """A collection of `ScoredToken`s, which are unpacked only as they are read."""

    def __init__(self) -> None:
        self._records: list[bytes] = []

    def extend(self, tokens: Iterable[ScoredToken]) -> int:
        """Returns the bytes that it has gained."""
        # Single precision loses nothing, since logprobs are float32.
        records = [msgpack.packb(token, use_single_float=True) for token in tokens]
        self._records += records
        return sum(record.__sizeof__() for record in records)

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[ScoredToken]:
        for record in self._records:
            token, offset, logprob, top = msgpack.unpackb(record, use_list=False)
            yield ScoredToken(token, offset, logprob, list(top))

    def __contains__(self, token: object) -> bool:
        return any(token == own for own in self)


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    """1 for the likeliest token."""
    decoded_token: str


Candidates = dict[int, Logprob] | None
"""By id, a prompt's token and then the likeliest in its place. Nothing predicts the first."""


class PromptLogprobs:
    """Kept as arrays until they are read."""

    def __init__(self, length: int, alternatives: int, token_bytes: Callable[[int], bytes]) -> None:
        self._alternatives, self._token_bytes, self._rows = alternatives, token_bytes, 0
        self._tokens = np.empty((length - 1, 1 + alternatives), np.int32)
        self._logprobs = np.empty(self._tokens.shape, np.float32)
        self._ranks = np.empty(length - 1, np.int32)

    def add(self, token: int, scores: Logprobs, row: int) -> None:
        assert scores.ranks is not None
        at, width = self._rows, self._alternatives
        self._tokens[at, 0], self._tokens[at, 1:] = token, scores.top_tokens[row, :width]
        self._logprobs[at, 0] = scores.chosen[row]
        self._logprobs[at, 1:] = scores.top_logprobs[row, :width]
        self._ranks[at] = scores.ranks[row]
        self._rows += 1

    def __iter__(self) -> Iterator[Candidates]:
        yield None
        for row in range(self._rows):
            ranks = [self._ranks.item(row), *range(1, 1 + self._alternatives)]
            entries = zip(
                self._tokens[row].tolist(), self._logprobs[row].tolist(), ranks, strict=True
            )
            yield {
                token: Logprob(max(logprob, LOWEST_LOGPROB), rank, self._text(token))
                for token, logprob, rank in entries
            }

    def _text(self, token: int) -> str:
        return self._token_bytes(token).decode(errors="replace")
