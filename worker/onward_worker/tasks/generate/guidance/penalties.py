"""A sequence's changes to single logits, kept up to date token by token."""

from array import array
from collections import Counter

from onward_protocol.guidance import LogitsProcessors

_TOO_EARLY = -1e20
"""Weaker than a grammar's mask: a complete grammar may leave nothing but a stop token."""


class Penalties:
    """Entry `i` divides the logit of `tokens[i]` by a scale, or multiplies it if it is negative,
    and then adds a shift.
    """

    def __init__(self, rules: LogitsProcessors) -> None:
        self.tokens, self.scales, self.shifts = array("i"), array("f"), array("f")
        self._presence, self._frequency = rules.presence_penalty, rules.frequency_penalty
        self._repetition, self._min_tokens = rules.repetition_penalty, rules.min_tokens
        self._counts_matter = bool(self._presence or self._frequency or self._repetition != 1)
        self._biases = dict(zip(rules.bias_tokens.tolist(), rules.biases.tolist(), strict=True))
        self._stop_tokens = frozenset(rules.stop_tokens.tolist() if rules.min_tokens else ())
        self._entries: dict[int, int] = {}
        self._prompt_is_text = rules.prompt_is_text
        self._in_prompt: set[int] = set()
        self._counts, self._generated = Counter[int](), 0
        for token in (*self._biases, *self._stop_tokens):
            self._update(token)

    def read_prompt(self, tokens: list[int]) -> None:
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
