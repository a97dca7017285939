"""One sequence's rules, following its tokens forwards, and backwards after rejected drafts."""

import time
from array import array
from concurrent import futures

import numpy as np

from onward_protocol.arrays import I32
from onward_protocol.forward import DEAD_END, DEFERRED
from onward_protocol.guidance import GuideStart
from onward_worker.guidance.grammar import Grammar, Vocabulary
from onward_worker.guidance.penalties import Penalties


class Guide:
    def __init__(self, start: GuideStart, vocabulary: Vocabulary) -> None:
        rules = start.rules
        self.penalties, self.grammar = Penalties(rules), None
        if rules.grammar is not None:
            source = rules.grammar.tobytes().decode(errors="replace")
            self.grammar = Grammar(source, rules.stop_tokens, vocabulary)
        self.length = 0
        self.sampled = 0
        """Its last row's token, which a PENDING one stands for."""
        self._prompt_length, self._generated = rules.prompt_length, array("i")
        self._deferred_length: int | None = None
        self.follow(0, start.prefix_ids.tolist())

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

    def mask(self, deadline: float) -> I32 | int:
        """The grammar's mask for the next token, or else DEFERRED or DEAD_END."""
        assert self.grammar is not None
        # A row after a deferred one is dropped, and must not displace the job that one waits for.
        if self._deferred_length is not None and self.length > self._deferred_length:
            return DEFERRED
        generated, self._deferred_length = np.array(self._generated, np.int32), None
        while True:
            job = self.grammar.mask_after(generated)
            if not (job.done() or futures.wait([job], deadline - time.monotonic()).done):
                self._deferred_length = self.length
                return DEFERRED
            if self.grammar.has_asked(generated):
                mask = job.result()
                return DEAD_END if mask is None else mask
