"""One sequence's rules, following its tokens forwards, and backwards after rejected drafts."""

import time
from array import array
from concurrent import futures

import numpy as np

from onward_protocol.arrays import I32
from onward_protocol.guidance import GuideStart
from onward_protocol.sampling import DEAD_END, DEFERRED
from onward_worker.tasks.generate.guidance.budget import Budget
from onward_worker.tasks.generate.guidance.grammar import Grammar
from onward_worker.tasks.generate.guidance.penalties import Penalties
from onward_worker.tasks.generate.guidance.vocabulary import Vocabulary, as_mask


class Guide:
    def __init__(self, start: GuideStart, vocabulary: Vocabulary, budget: Budget) -> None:
        rules = start.logits_processors
        self.penalties, self.grammar = Penalties(rules), None
        if rules.grammar is not None:
            self.grammar = Grammar(rules.grammar.tobytes(), rules.stop_tokens, vocabulary, budget)
        self._allowed: I32 | None = None
        if rules.allowed_tokens is not None:
            self._allowed = as_mask(rules.allowed_tokens, vocabulary.words)
        self.length = 0
        self.sampled = 0
        """Its last row's token, which a PENDING one stands for."""
        self._prompt_length, self._generated = rules.prompt_length, array("i")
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
            self.penalties.read_prompt(tokens[:in_prompt])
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
