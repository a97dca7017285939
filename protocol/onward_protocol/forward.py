"""One model step: what a worker is asked to run, and what it answers."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

import numpy as np

from onward_protocol.arrays import F32, I32, I64, F32Matrix, I32Matrix
from onward_protocol.embedding import Embedding, Multimodal, States
from onward_protocol.guidance import Guidance

PADDING_BLOCK = 0
"""Fills out block tables, and never holds a sequence's tokens."""
PENDING = -1
"""As a sequence's first token id: the token that the worker last sampled for its slot."""
SAMPLE = -1
"""As a row's target: draw a token instead of scoring a given one."""
NOT_FINITE = -1
"""As a row's output token: its logits were NaN or infinite."""
DEFERRED = -2
"""As a row's output token: its grammar was not ready, so the row must be run again."""
DEAD_END = -3
"""As a row's output token: its grammar failed, or allows no token."""
NO_LOGPROBS = -1
NO_LAYER = -1
MAX_LOGPROBS = 20
MAX_SELECTED = 1024
MAX_DRAFTS = 15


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
class Sampling:
    """`targets` has one entry per logit row; the other fields have one per sequence."""

    targets: I32
    """The token to score, or SAMPLE, which only a sequence's last row may ask for."""
    slots: I32
    """The row of the worker's slot table that keeps the sampled token for the next step."""
    temperature: F32
    top_k: I32
    """0 keeps every token."""
    top_p: F32
    min_p: F32
    seed: I64
    num_logprobs: I32
    """How many alternatives to report beside the token's own logprob, or NO_LOGPROBS."""


@dataclass(frozen=True, slots=True)
class BlockCopy:
    """KV blocks copied before the model runs. No block is both a source and a destination."""

    sources: I32
    destinations: I32


@dataclass(frozen=True, slots=True)
class Speculation:
    """Lets the worker advance a decoding sequence by more than one token.

    The scheduler hears of that a step late, so a PENDING token's position and cached length are
    the least that they can be. The worker's slot table has the true ones.
    """

    reach: I32
    """Per sequence: its blocks cover every position below this, and none beyond is wanted."""
    admitted: I32
    """The sequences that are new to their slots."""
    prefix_ids: I32
    """Their cached tokens, end to end, which drafters would otherwise never see."""


@dataclass(frozen=True, slots=True)
class Selection:
    """Asks for a few values from each row of a logits-only batch. One entry per logit row."""

    top_k: I32
    picks: I32Matrix
    """The tokens whose logits are wanted."""
    whole_rows: bool = False
    """Whether the rows themselves are wanted too."""


@dataclass(frozen=True, slots=True)
class Parallel:
    """For data ranks that share experts, and so run every step together."""

    token_counts: I32
    """By data rank. One with none gets an empty batch."""


@dataclass(frozen=True, slots=True)
class Experts:
    """Carried out after the step, in the order of the fields. Every rank gets the same."""

    collect_load: bool
    """Report how many tokens each place has had since that was last reported."""
    layer_to_preload: int = NO_LAYER
    """Fetch what `placement` needs, in the background. Repeat it until the reply says it is."""
    layer_to_activate: int = NO_LAYER
    placement: I32 | None = None
    """Of that layer: the expert in each place. The ranks hold even runs of the places."""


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
    embedding: Embedding | None = None
    multimodal: Multimodal | None = None
    parallel: Parallel | None = None
    experts: Experts | None = None
    position_offsets: I32Matrix | None = None
    """Per token: what its rotary time, height and width add to its position."""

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
        blocks = -(-lens // block_size)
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
class Logprobs:
    """One entry per logit row, from the model's own distribution, before temperature and filters.

    A row's entries beyond what its sequence asked for are zeros.
    """

    chosen: F32
    top_tokens: I32Matrix
    """Most likely first, as many columns as the batch's largest `num_logprobs`."""
    top_logprobs: F32Matrix


@dataclass(frozen=True, slots=True)
class Acceptance:
    """One entry per sequence. Each accepted draft adds a row to those that it asked for."""

    drafted: I32
    accepted: I32


@dataclass(frozen=True, slots=True)
class Selected:
    """One entry per logit row. A row's entries beyond its own `top_k` are zeros."""

    top_tokens: I32Matrix
    """Largest logit first."""
    top_logits: F32Matrix
    picked_logits: F32Matrix
    log_sum_exp: F32
    """Of the whole row. A logit less this is a logprob."""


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

    def take(self, rows: list[int]) -> "ForwardOutput":
        """Only these rows of a sampled batch."""
        assert self.tokens is not None
        logprobs = self.logprobs and Logprobs(
            self.logprobs.chosen[rows],
            self.logprobs.top_tokens[rows],
            self.logprobs.top_logprobs[rows],
        )
        return replace(self, tokens=self.tokens[rows], logprobs=logprobs)
