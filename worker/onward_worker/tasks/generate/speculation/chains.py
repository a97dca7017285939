"""A decoding sequence with its drafts, and the draft and validate inputs made from it."""

import dataclasses
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from onward_protocol.embedding import EmbeddingInput, States
from onward_protocol.forward import AttentionInput, BatchMeta, ForwardInput
from onward_protocol.sampling import SAMPLE, Sampling
from onward_worker.tasks.generate.speculation.history import History
from onward_worker.tasks.generate.speculation.odds import Odds

_PER_SEQUENCE = [f.name for f in dataclasses.fields(Sampling) if f.name != "targets"]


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


def chunks(batch: ForwardInput, history: History, spans: list[Span]) -> ForwardInput:
    """A draft or validate input, with the blocks and sampling settings that `batch` gives."""
    chains, starts, stops, rows = zip(*spans, strict=True)
    indices = np.array([chain.index for chain in chains])
    cached, logit_rows = np.array(starts, np.int32), np.array(rows, np.int32)
    tables = batch.attention.block_tables[indices]
    attention = AttentionInput(np.array(stops, np.int32) - cached, cached, tables)
    settings = {name: getattr(batch.sampling, name)[indices] for name in _PER_SEQUENCE}
    positions = np.array([p for _, start, stop, _ in spans for p in range(start, stop)], np.int32)
    # A sequence that decodes has one token in `batch`, and keeps its offsets from there on.
    offsets = batch.position_offsets
    if offsets is not None:
        offsets = np.maximum(offsets[indices.repeat(attention.query_lens)], -positions[:, None])
    return ForwardInput(
        token_ids=history.tokens[settings["slots"].repeat(attention.query_lens), positions],
        positions=positions,
        logit_rows=logit_rows,
        meta=BatchMeta.describe(batch.meta.batch_id, attention),
        attention=attention,
        sampling=Sampling(targets=np.full(sum(rows), SAMPLE, np.int32), **settings),
        embedding=EmbeddingInput(states=States(batch.states.ids[indices])),
        position_offsets=offsets,
    )
