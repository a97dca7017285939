"""One model step: what a worker is asked to run, and what it answers.

Whoever builds a batch by hand finds its groups and their constants here.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np

from onward_protocol.arrays import I32, F32Matrix, I32Matrix, ceil_div
from onward_protocol.bounds import BatchGroup, check_limit, check_range
from onward_protocol.diffusion import Diffusion, DiffusionOutput
from onward_protocol.embedding import EmbeddingInput, States
from onward_protocol.errors import ProtocolError
from onward_protocol.experts import ExpertInput, ParallelInput
from onward_protocol.guidance import Guidance
from onward_protocol.multimodal import Multimodal
from onward_protocol.recommendation import Found, Recommendation
from onward_protocol.sampling import DEAD_END as DEAD_END
from onward_protocol.sampling import DEFERRED as DEFERRED
from onward_protocol.sampling import MAX_LOGPROBS as MAX_LOGPROBS
from onward_protocol.sampling import NO_LOGPROBS as NO_LOGPROBS
from onward_protocol.sampling import NOT_FINITE as NOT_FINITE
from onward_protocol.sampling import SAMPLE as SAMPLE
from onward_protocol.sampling import Logprobs, Sampling
from onward_protocol.selection import MAX_SELECTED as MAX_SELECTED
from onward_protocol.selection import Selected, Selection
from onward_protocol.speculation import Acceptance, Speculation

if TYPE_CHECKING:
    from onward_protocol.control import WorkerInfo

PADDING_BLOCK = 0
"""Fills out block tables, and never holds a sequence's tokens."""
PENDING = -1
"""As a sequence's first token id: the token that the worker last sampled for its slot."""


class ForwardType(IntEnum):
    EMPTY = 0
    PREFILL = 1
    CHUNKED_PREFILL = 2
    DECODE = 3
    MIXED = 4


@dataclass(frozen=True, slots=True)
class AttentionInput:
    """One entry per sequence. The worker derives KV lengths, cache slots and the paged layout."""

    query_lens: I32
    """Tokens in this step. A sequence with none is stopped."""
    cached_lens: I32
    block_tables: I32Matrix


@dataclass(frozen=True, slots=True)
class BatchMeta:
    batch_id: int
    forward_type: ForwardType
    num_sequences: int
    max_query_len: int
    max_kv_len: int

    @classmethod
    def describe(cls, batch_id: int, attention: AttentionInput) -> "BatchMeta":
        query_lens, cached_lens = attention.query_lens, attention.cached_lens
        max_query_len = int(query_lens.max(initial=0))
        max_kv_len = int((query_lens + cached_lens).max(initial=0))
        if max_query_len == 0:
            kind = ForwardType.EMPTY
        elif not np.count_nonzero(cached_lens):
            kind = ForwardType.PREFILL
        elif max_query_len == 1:
            kind = ForwardType.DECODE
        elif np.count_nonzero(cached_lens[query_lens == 1]):
            kind = ForwardType.MIXED
        else:
            kind = ForwardType.CHUNKED_PREFILL
        return cls(batch_id, kind, len(query_lens), max_query_len, max_kv_len)


@dataclass(frozen=True, slots=True)
class BlockCopy(BatchGroup):
    """KV blocks copied before the model runs. No block is both a source and a destination."""

    sources: I32
    destinations: I32

    def check(self, batch: "ForwardInput", limits: "WorkerInfo") -> None:
        copies = len(self.sources)
        check_limit("block copies", copies, limits.max_num_seqs)
        check_range("sources", self.sources, copies, 1, limits.num_blocks - 1)
        check_range("destinations", self.destinations, copies, 1, limits.num_blocks - 1)
        if len(set(self.destinations.tolist()) - set(self.sources.tolist())) < copies:
            raise ProtocolError("destinations repeats a block, or overlaps sources")


@dataclass(frozen=True, slots=True)
class ForwardInput:
    token_ids: I32
    """Every sequence's tokens for this step, end to end."""
    positions: I32
    logit_rows: I32
    """Per sequence, how many of its last tokens need logits."""
    meta: BatchMeta
    attention: AttentionInput
    sampling: Sampling | None = None
    block_copy: BlockCopy | None = None
    speculation: Speculation | None = None
    guidance: Guidance | None = None
    selection: Selection | None = None
    embedding: EmbeddingInput | None = None
    multimodal: Multimodal | None = None
    parallel: ParallelInput | None = None
    experts: ExpertInput | None = None
    position_offsets: I32Matrix | None = None
    """Per token: what its rotary time, height and width add to its position."""
    recommendation: Recommendation | None = None
    diffusion: Diffusion | None = None

    @property
    def logits_only(self) -> bool:
        """Whether the reply carries logits instead of tokens."""
        return self.sampling is None

    @property
    def states(self) -> States:
        """Unless the batch says otherwise, its sequences use the recurrent states from 1 up."""
        if self.embedding is not None and self.embedding.states is not None:
            return self.embedding.states
        return States(np.arange(1, self.meta.num_sequences + 1, dtype=np.int32))

    @classmethod
    def from_prompts(
        cls, prompts: Sequence[Sequence[int]], block_size: int, *, all_positions: bool = False
    ) -> "ForwardInput":
        """Ask for each prompt's next-token logits, using the worker's cache from block 1 up."""
        lens = np.array([len(prompt) for prompt in prompts], np.int32)
        blocks = ceil_div(lens, block_size)
        occupied = np.arange(blocks.max(initial=0)) < blocks[:, None]
        block_tables = np.full(occupied.shape, PADDING_BLOCK, np.int32)
        block_tables[occupied] = np.arange(1, blocks.sum() + 1)
        attention = AttentionInput(lens, np.zeros_like(lens), block_tables)
        return cls(
            token_ids=np.array([operator.index(t) for prompt in prompts for t in prompt], np.int32),
            positions=np.array([position for n in lens for position in range(n)], np.int32),
            logit_rows=lens if all_positions else np.ones_like(lens),
            meta=BatchMeta.describe(0, attention),
            attention=attention,
        )


@dataclass(frozen=True, slots=True)
class StepTimes:
    """The seconds that a step took in the worker."""

    draft: float = 0.0
    guide: float = 0.0
    total: float = 0.0


@dataclass(frozen=True, slots=True)
class ForwardOutput:
    """A logits-only batch gets `logits` or `selected`. Others get `tokens`, and any `logprobs`."""

    batch_id: int
    logits: F32Matrix | None = None
    tokens: I32 | None = None
    """Per logit row: the sampled token, the scored target, or a negative code."""
    logprobs: Logprobs | None = None
    acceptance: Acceptance | None = None
    selected: Selected | None = None
    expert_load: I32Matrix | None = None
    """By layer and place, over all ranks. Without balancing, a place is an expert."""
    preloaded: bool = False
    """Whether every rank is ready to activate the layer to preload."""
    times: StepTimes = field(default=StepTimes(), compare=False)
    found: tuple[Found, ...] = ()
    """One for each search."""
    drawn: tuple[DiffusionOutput, ...] = ()

    @property
    def has_faults(self) -> bool:
        """Whether some row has a negative code instead of a token."""
        return self.tokens is not None and bool(np.count_nonzero(self.tokens < 0))

    def take(self, rows: list[int]) -> "ForwardOutput":
        """Only these rows of a sampled batch."""
        assert self.tokens is not None
        logprobs = self.logprobs and Logprobs(
            self.logprobs.chosen[rows],
            self.logprobs.top_tokens[rows],
            self.logprobs.top_logprobs[rows],
            None if self.logprobs.ranks is None else self.logprobs.ranks[rows],
        )
        return replace(self, tokens=self.tokens[rows], logprobs=logprobs)
