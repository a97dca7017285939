"""One prompt's answer as it grows: from the engine's rows to text, logprobs and a finish reason."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onward.metrics import Metrics
from onward.text.detokenizer import Detokenizer
from onward.text.tokenizer import Tokenizer
from onward.ticket import Rows
from onward_protocol.forward import NO_LOGPROBS
from onward_protocol.requests import Finish, SamplingParams

LOWEST_LOGPROB = -9999.0
"""Stands for minus infinity, which JSON lacks."""


class Prompt(NamedTuple):
    token_ids: list[int]
    text: str | None = None


@dataclass(frozen=True, slots=True)
class Generation:
    prompt: Prompt
    sampling: SamplingParams
    stops: Sequence[str] = ()
    echo: bool = False


class ScoredToken(NamedTuple):
    token: bytes
    offset: int
    """Where it starts in the choice's text, in characters."""
    logprob: float | None
    """None for a prompt's first token, which nothing predicts."""
    top: list[tuple[bytes, float]]


class Delta(NamedTuple):
    """The next part of a choice. Its last part, and no other, has a finish reason."""

    choice: int
    text: str
    scores: list[ScoredToken]
    finish_reason: str | None
    generated_tokens: int
    """In the whole choice so far."""


class Choice:
    def __init__(
        self, index: int, generation: Generation, tokenizer: Tokenizer, metrics: Metrics
    ) -> None:
        self._index, self._tokenizer, self._metrics = index, tokenizer, metrics
        self._num_logprobs = generation.sampling.num_logprobs
        self._detokenizer = Detokenizer(generation.stops)
        self._generated = 0
        self._started = self._last_token = time.monotonic()
        self._text = ""
        self._scores: list[ScoredToken] = []
        self._unscored_offsets: list[int] = []
        """Of the prompt tokens whose rows are still to come, last first."""
        self._prompt_length = 0
        if generation.echo:
            self._echo(generation.prompt)
        prompt_tokens = len(generation.prompt.token_ids)
        self.first_row = prompt_tokens - 1 - len(self._unscored_offsets)
        self.needs_model = bool(generation.sampling.max_tokens or self._unscored_offsets)
        metrics.prompt_tokens.inc(prompt_tokens)

    def advance(self, rows: Rows) -> Delta:
        assert rows.output.tokens is not None
        for row in rows.span:
            token = rows.output.tokens.item(row)
            if self._unscored_offsets:
                self._score(rows, row, token, self._unscored_offsets.pop())
                continue
            if self._num_logprobs != NO_LOGPROBS:
                self._score(rows, row, token, self._prompt_length + self._detokenizer.length)
            self._count_token()
            is_stop_token = rows.finish == Finish.STOP and row == rows.span[-1]
            if not is_stop_token and token not in self._tokenizer.special_ids:
                self._text += self._detokenizer.add(self._tokenizer.token_bytes(token))
            if self._detokenizer.stopped:
                return self.finish("stop")
        if rows.finish != Finish.RUNNING:
            return self.finish("stop" if rows.finish == Finish.STOP else "length")
        return self._take(None)

    def finish(self, reason: str) -> Delta:
        if not self._detokenizer.stopped:
            self._text += self._detokenizer.add(b"", last=True)
        self._metrics.finished[reason].inc()
        self._metrics.latency.observe(time.monotonic() - self._started)
        return self._take(reason)

    def _take(self, finish_reason: str | None) -> Delta:
        delta = Delta(self._index, self._text, self._scores, finish_reason, self._generated)
        self._text, self._scores = "", []
        return delta

    def _echo(self, prompt: Prompt) -> None:
        pieces = [self._tokenizer.token_bytes(token) for token in prompt.token_ids]
        decoded = b"".join(pieces).decode(errors="replace")
        self._text = decoded if prompt.text is None else prompt.text
        self._prompt_length = len(self._text)
        if self._num_logprobs == NO_LOGPROBS:
            return
        detokenizer, ends = Detokenizer(), []
        for piece in pieces:
            detokenizer.add(piece)
            ends.append(detokenizer.length)
        # Whatever the tokenizer put before the text, such as BOS, takes no room in it.
        added = max(detokenizer.length - self._prompt_length, 0)
        self._unscored_offsets = [max(end - added, 0) for end in reversed(ends[:-1])]
        self._scores.append(ScoredToken(pieces[0], 0, None, []))

    def _score(self, rows: Rows, row: int, token: int, offset: int) -> None:
        logprobs, token_bytes = rows.output.logprobs, self._tokenizer.token_bytes
        assert logprobs is not None
        others = logprobs.top_tokens[row, : self._num_logprobs].tolist()
        values = logprobs.top_logprobs[row, : self._num_logprobs].tolist()
        top = [
            (token_bytes(t), max(v, LOWEST_LOGPROB)) for t, v in zip(others, values, strict=True)
        ]
        logprob = max(logprobs.chosen.item(row), LOWEST_LOGPROB)
        self._scores.append(ScoredToken(token_bytes(token), offset, logprob, top))

    def _count_token(self) -> None:
        now, metrics = time.monotonic(), self._metrics
        wait = metrics.next_token if self._generated else metrics.first_token
        wait.observe(now - self._last_token)
        metrics.generated_tokens.inc()
        self._generated, self._last_token = self._generated + 1, now
