"""A decoding sequence with its drafts, and the draft and validate inputs made from it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from onward_protocol.arrays import BatchIndex
from onward_protocol.forward import ForwardInput
from onward_worker.tasks.generate.speculation.history import History
from onward_worker.tasks.generate.speculation.odds import Odds

_UNGUIDED = {"guidance": None}
"""A draft model runs without logits processors."""


@dataclass(slots=True)
class Chain:
    index: int
    """In the scheduler's batch."""
    slot: int
    position: int
    """Of its newest real token, which this step computes."""
    room: int
    """For drafts."""
    survival: float = 1.0
    """The chance that every draft so far is accepted."""
    drafts: list[tuple[int, tuple[Odds, ...]]] = field(default_factory=list)
    """Each token, with the estimates that its fate will correct."""

    @property
    def end(self) -> int:
        """The position of the next draft."""
        return self.position + 1 + len(self.drafts)

    def extend(self, history: History, token: int, *odds: Odds) -> None:
        history.tokens[self.slot, self.end] = token
        self.drafts.append((token, odds))
        self.survival *= odds[0].chance

    def settle(self, samples: list[int]) -> int:
        """The one acceptance rule: keep drafts while they are what the model itself sampled."""
        for accepted, (token, estimates) in enumerate(self.drafts):
            for odds in estimates:
                odds.observe(token == samples[accepted])
            if token != samples[accepted]:
                return accepted
        return len(self.drafts)


class Span(NamedTuple):
    """Positions of a chain to compute, with a sample after each of the last `rows`."""

    chain: Chain
    start: int
    stop: int
    rows: int


def chunks(
    batch: ForwardInput, history: History, spans: list[Span], *, is_draft: bool = True
) -> ForwardInput:
    """A draft or validate input. In `batch`, each sequence has one token and one sampled row."""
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
