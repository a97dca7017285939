"""One sequence's logits processors: its penalties, biases, allowed tokens and grammar."""

import time
from array import array
from collections import Counter
from concurrent import futures

import numpy as np

from onward_protocol.arrays import I32
from onward_protocol.guidance import GuideStart, LogitsProcessors
from onward_protocol.sampling import DEAD_END, DEFERRED
from onward_worker.tasks.generate.guidance.masks import GrammarBudget, GrammarMasks
from onward_worker.tasks.generate.guidance.vocabulary import Vocabulary, as_mask

_TOO_EARLY = -1e20
"""Weaker than a grammar's mask: a complete grammar may leave nothing but a stop token."""


class Penalties:
    """Changes to single logits, kept up to date token by token.

    Entry `i` divides the logit of `tokens[i]` by a scale, or multiplies it if it is negative, and
    then adds a shift.
    """

    def __init__(self, params: LogitsProcessors) -> None:
        self.tokens, self.scales, self.shifts = array("i"), array("f"), array("f")
        self._presence, self._frequency = params.presence_penalty, params.frequency_penalty
        self._repetition, self._min_tokens = params.repetition_penalty, params.min_tokens
        self._counts_matter = bool(self._presence or self._frequency or self._repetition != 1)
        self._biases = dict(zip(params.bias_tokens.tolist(), params.biases.tolist(), strict=True))
        self._stop_tokens = frozenset(params.stop_tokens.tolist() if params.min_tokens else ())
        self._entries: dict[int, int] = {}
        self._prompt_is_text = params.prompt_is_text
        self._in_prompt: set[int] = set()
        self._counts, self._generated = Counter[int](), 0
        for token in (*self._biases, *self._stop_tokens):
            self._update(token)

    def add_prompt(self, tokens: list[int]) -> None:
        if self._repetition != 1 and self._prompt_is_text:
            for token in set(tokens) - self._in_prompt:
                self._in_prompt.add(token)
                self._update(token)

    def count(self, token: int, change: int) -> None:
        """A token has been generated (1), or taken back (-1)."""
        was_early = self._generated < self._min_tokens
        self._generated += change
        if self._counts_matter:
            self._counts[token] += change
            self._update(token)
        if was_early != (self._generated < self._min_tokens):
            for stop_token in self._stop_tokens:
                self._update(stop_token)

    def _update(self, token: int) -> None:
        if (entry := self._entries.setdefault(token, len(self.tokens))) == len(self.tokens):
            self.tokens.append(token)
            self.scales.append(1)
            self.shifts.append(0)
        count = self._counts[token]
        shift = self._biases.get(token, 0) - count * self._frequency - bool(count) * self._presence
        too_early = self._generated < self._min_tokens and token in self._stop_tokens
        self.scales[entry] = self._repetition if count or token in self._in_prompt else 1
        self.shifts[entry] = _TOO_EARLY if too_early else shift


class ProcessorState:
    """Follows its sequence's tokens forwards, and backwards after rejected drafts."""

    def __init__(self, start: GuideStart, vocabulary: Vocabulary, budget: GrammarBudget) -> None:
        params = start.logits_processors
        self.penalties, self.grammar = Penalties(params), None
        if params.grammar is not None:
            self.grammar = GrammarMasks(
                params.grammar.tobytes(), params.stop_tokens, vocabulary, budget
            )
        self._allowed: I32 | None = None
        if params.allowed_tokens is not None:
            self._allowed = as_mask(params.allowed_tokens, vocabulary.words)
        self.length = 0
        self.sampled = 0
        """Its last row's token, which a PENDING one stands for."""
        self._prompt_length, self._generated = params.prompt_length, array("i")
        self._deferred_length: int | None = None
        self._retried: tuple[I32, I32 | int] | None = None
        """The tokens and mask of a deferred row, which another rank may defer once more."""
        self.follow(0, start.prefix_ids.tolist())

    def prepare(self) -> None:
        if self.grammar is not None:
            self.grammar.prepare(np.array(self._generated, np.int32))

    def close(self) -> None:
        if self.grammar is not None:
            self.grammar.close()

    def follow(self, position: int, tokens: list[int]) -> None:
        """From this position on, the sequence is these tokens."""
        in_prompt = max(self._prompt_length - position, 0)
        while len(self._generated) > max(position - self._prompt_length, 0):
            self.penalties.count(self._generated.pop(), -1)
        if in_prompt:
            self.penalties.add_prompt(tokens[:in_prompt])
        for token in tokens[in_prompt:]:
            self._generated.append(token)
            self.penalties.count(token, 1)
        self.length = position + len(tokens)

    def mask(self, deadline: float) -> I32 | int | None:
        """For the next token, or else DEFERRED or DEAD_END. None if any token may follow."""
        if self.grammar is None:
            return self._allowed
        mask = self._grammar_mask(deadline)
        if self._allowed is None or isinstance(mask, int):
            return mask
        return both if (both := mask & self._allowed).any() else DEAD_END

    def _grammar_mask(self, deadline: float) -> I32 | int:
        assert self.grammar is not None
        # A row after a deferred one is dropped, and must not displace the job that one waits for.
        if self._deferred_length is not None and self.length > self._deferred_length:
            return DEFERRED
        is_retry, self._deferred_length = self._deferred_length is not None, None
        generated = np.array(self._generated, np.int32)
        if self._retried and np.array_equal(self._retried[0], generated):
            return self._retried[1]
        while True:
            job = self.grammar.mask_after(generated)
            if not (job.done() or futures.wait([job], deadline - time.monotonic()).done):
                self.defer(self.length)
                return DEFERRED
            if self.grammar.has_asked(generated):
                mask = DEAD_END if (found := job.result()) is None else found
                if is_retry:
                    self._retried = generated, mask
                return mask

    def defer(self, length: int) -> None:
        """The row after that many tokens will be run again, unless an earlier one is."""
        self._deferred_length = min(length, self._deferred_length or length)
