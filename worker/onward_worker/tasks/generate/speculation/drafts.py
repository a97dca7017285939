"""Chains of draft tokens: where they are kept, how they run, and what a drafter must do."""

import mmap
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from onward_protocol.arrays import BatchIndex
from onward_protocol.forward import PENDING, ForwardInput, ForwardOutput
from onward_protocol.limits import WorkerInfo
from onward_protocol.sampling import SAMPLE
from onward_worker.runner.base import Launched

_TOKEN_BYTES = 4
_MEMORY = 200
_PRIOR_WEIGHT = 4
"""Both in drafts, for an acceptance rate."""
_UNGUIDED = {"guidance": None}
"""A draft model runs without logits processors."""


class TokenHistory:
    """Each slot's tokens so far, on the host, where drafters read them."""

    def __init__(self, limits: WorkerInfo) -> None:
        shape = (limits.max_num_seqs, limits.max_model_len + 1)
        self._memory = mmap.mmap(-1, shape[0] * shape[1] * _TOKEN_BYTES, mmap.MAP_PRIVATE)
        self.tokens = np.ndarray(shape, np.int32, self._memory)
        """Past a sequence's newest token lie its drafts."""

    def record(self, batch: ForwardInput, output: ForwardOutput) -> None:
        """Take in a step that ran without drafts."""
        sampling, speculation, attention = batch.sampling, batch.speculation, batch.attention
        assert sampling is not None
        assert speculation is not None
        assert output.tokens is not None
        first = 0
        for index in speculation.admitted.tolist():
            cached = attention.cached_lens[index]
            self.tokens[sampling.slots[index], :cached] = speculation.prefix_ids[first:][:cached]
            first += cached
        known = batch.token_ids != PENDING
        slots = sampling.slots.repeat(attention.query_lens)
        self.tokens[slots[known], batch.positions[known]] = batch.token_ids[known]
        sampled = sampling.targets == SAMPLE
        owners = np.arange(batch.meta.num_sequences).repeat(batch.logit_rows)[sampled]
        lengths = attention.cached_lens + attention.query_lens
        self.tokens[sampling.slots[owners], lengths[owners]] = output.tokens[sampled].clip(0)

    def after_last_repeat(self, slot: int, end: int, length: int) -> int | None:
        """The token that followed the `length` tokens before `end`, when they last occurred."""
        if length >= end:
            return None
        base = slot * self.tokens.strides[0]
        stop = base + end * _TOKEN_BYTES
        phrase = self._memory[stop - length * _TOKEN_BYTES : stop]
        found = self._memory.rfind(phrase, base, stop - _TOKEN_BYTES)
        while found > 0 and found % _TOKEN_BYTES:  # The same bytes, astride other tokens.
            found = self._memory.rfind(phrase, base, found + len(phrase) - 1)
        if found < 0:
            return None
        return int(self.tokens[slot, (found - base) // _TOKEN_BYTES + length])


class AcceptanceRate:
    """An average that starts at a guess, and in time follows the most recent drafts."""

    def __init__(self, guess: float) -> None:
        self.value = guess
        self._seen = _PRIOR_WEIGHT

    def observe(self, accepted: bool) -> None:
        self._seen = min(self._seen + 1, _MEMORY)
        self.value += (accepted - self.value) / self._seen

    def discount_past(self) -> None:
        """It has seen no draft for a while, so the next ones count for more."""
        self._seen = min(self._seen, _PRIOR_WEIGHT)


@dataclass(slots=True)
class Chain:
    """A decoding sequence with its drafts."""

    index: int
    """In the scheduler's batch."""
    slot: int
    position: int
    """Of its newest real token, which this step computes."""
    room: int
    """For drafts."""
    survival: float = 1.0
    """The chance that every draft so far is accepted."""
    drafts: list[tuple[int, tuple[AcceptanceRate, ...]]] = field(default_factory=list)
    """Each token, with the rates that its acceptance or rejection will update."""

    @property
    def end(self) -> int:
        """The position of the next draft."""
        return self.position + 1 + len(self.drafts)

    def extend(self, history: TokenHistory, token: int, *rates: AcceptanceRate) -> None:
        history.tokens[self.slot, self.end] = token
        self.drafts.append((token, rates))
        self.survival *= rates[0].value

    def accept(self, samples: list[int]) -> int:
        """The one acceptance rule: keep drafts while they are what the model itself sampled."""
        for accepted, (token, rates) in enumerate(self.drafts):
            for rate in rates:
                rate.observe(token == samples[accepted])
            if token != samples[accepted]:
                return accepted
        return len(self.drafts)


class ChainSpan(NamedTuple):
    """Positions of a chain to compute, with a sample after each of the last `rows`."""

    chain: Chain
    start: int
    stop: int
    rows: int


def batch_of_spans(
    batch: ForwardInput, history: TokenHistory, spans: list[ChainSpan], *, is_draft: bool = True
) -> ForwardInput:
    """A draft or verify step. In `batch`, each sequence has one token and one sampled row."""
    chains, starts, stops, rows = zip(*spans, strict=True)
    assert batch.sampling is not None
    sequences = np.array([chain.index for chain in chains])
    cached, logit_rows = np.array(starts, np.int32), np.array(rows, np.int32)
    lens = np.array(stops, np.int32) - cached
    tokens = sequences.repeat(lens)
    positions = np.array([p for _, start, stop, _ in spans for p in range(start, stop)], np.int32)
    step = batch.take(
        BatchIndex(sequences, tokens, sequences.repeat(logit_rows), is_draft=is_draft),
        token_ids=history.tokens[batch.sampling.slots[tokens], positions],
        positions=positions,
        logit_rows=logit_rows,
        query_lens=lens,
        cached_lens=cached,
        **(_UNGUIDED if is_draft else {}),
    )
    # A decoding sequence keeps its offsets, which must not put an earlier token below position 0.
    if (offsets := step.position_offsets) is not None:
        np.maximum(offsets, -positions[:, None], out=offsets)
    return step


class Drafter(ABC):
    needs_next_tokens: ClassVar[bool] = False

    @abstractmethod
    def acceptance(self, chain: Chain) -> float:
        """The probability that its next draft for this chain would be accepted."""

    def seconds(self, chains: list[Chain]) -> float:
        """The time to draft one more token for each chain."""
        return 0.0

    def prefill_seconds(self, chains: list[Chain]) -> float:
        """The time that it needs once, to catch up with their tokens."""
        return 0.0

    @abstractmethod
    def extend(self, batch: ForwardInput, chains: list[Chain]) -> None:
        """Add one draft to each chain that it has one for."""

    def follow(self, batch: ForwardInput, launched: Launched) -> None:  # noqa: B027
        """The target model has been given this step."""

    def rewind(self, slot: int, position: int) -> None:  # noqa: B027
        """The slot's tokens from here on are not those that it saw."""

    @abstractmethod
    def discount_past(self) -> None:
        """Its acceptance rates have not been tested lately."""
