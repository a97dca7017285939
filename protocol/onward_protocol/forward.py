"""One model step: what a worker is asked to run, and what it answers.

A group that serves one feature is defined in that feature's file, with its check.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import Annotated, Any, Self

import numpy as np

from onward_protocol.arrays import (
    I32,
    Action,
    BatchIndex,
    F32Matrix,
    I32Matrix,
    OnArrival,
    Padding,
    PerBatch,
    PerSequence,
    PerToken,
    ceil_div,
    take_plan,
)
from onward_protocol.diffusion import Diffusion, DiffusionOutput
from onward_protocol.embedding import EmbeddingInput, States
from onward_protocol.errors import ProtocolError
from onward_protocol.experts import ExpertInput, ParallelInput
from onward_protocol.guidance import Guidance
from onward_protocol.limits import BatchGroup, BatchShape, WorkerInfo, check_limit, check_range
from onward_protocol.multimodal import Multimodal, check_position_offsets
from onward_protocol.recommendation import Recommendation, RecommendedItems
from onward_protocol.sampling import Logprobs, Sampling
from onward_protocol.selection import Selected, Selection

PADDING_BLOCK = 0
"""Fills out block tables, and never holds a sequence's tokens."""
PENDING = -1
"""As a sequence's first token id: the token that the worker last sampled for its slot."""
MAX_DRAFTS = 15


class ForwardType(IntEnum):
    EMPTY = 0
    PREFILL = 1
    CHUNKED_PREFILL = 2
    DECODE = 3
    MIXED = 4


@dataclass(frozen=True, slots=True)
class AttentionInput:
    """The worker derives KV lengths, cache slots and the paged layout."""

    query_lens: Annotated[PerSequence[I32], Padding(1)]
    """Tokens in this step. A sequence with none is stopped."""
    cached_lens: PerSequence[I32]
    block_tables: Annotated[PerSequence[I32Matrix], Padding(PADDING_BLOCK)]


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
        max_query_len, max_kv_len = _longest(query_lens), _longest(query_lens + cached_lens)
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


def _longest(lengths: I32) -> int:
    """On short arrays argmax is several times faster than max."""
    return lengths.item(lengths.argmax()) if len(lengths) else 0


@dataclass(frozen=True, slots=True)
class BlockCopy(BatchGroup):
    """KV blocks copied before the model runs. No block is both a source and a destination."""

    sources: I32
    destinations: I32

    def check(self, batch: BatchShape, limits: WorkerInfo) -> None:
        copies = len(self.sources)
        check_limit("block copies", copies, limits.max_num_seqs)
        check_range("sources", self.sources, copies, 1, limits.num_blocks - 1)
        check_range("destinations", self.destinations, copies, 1, limits.num_blocks - 1)
        if len(set(self.destinations.tolist()) - set(self.sources.tolist())) < copies:
            raise ProtocolError("destinations repeats a block, or overlaps sources")


@dataclass(frozen=True, slots=True)
class Speculation(BatchGroup):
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

    def check(self, batch: BatchShape, limits: WorkerInfo) -> None:
        sequences, admitted = batch.num_sequences, self.admitted
        if batch.logits_only or not limits.max_drafts:
            raise ProtocolError("speculation needs a sampled batch and a worker that speculates")
        check_range("reach", self.reach, sequences, 1, limits.max_model_len)
        if np.count_nonzero(self.reach < batch.cached_lens + batch.query_lens):
            raise ProtocolError("reach is less than a sequence's length")
        check_range("admitted", admitted, min(len(admitted), sequences), 0, sequences - 1)
        cached = int(batch.cached_lens[admitted].sum()) if len(admitted) else 0
        check_range("prefix_ids", self.prefix_ids, cached, 0, limits.vocab_size - 1)


@dataclass(frozen=True, slots=True)
class ForwardInput:
    """Each field says what it is indexed by, or is a group whose own fields do."""

    token_ids: PerToken[I32]
    """Every sequence's tokens for this step, end to end."""
    positions: PerToken[I32]
    logit_rows: Annotated[PerSequence[I32], Padding(1)]
    """How many of its last tokens need logits."""
    meta: PerBatch[BatchMeta]
    attention: AttentionInput
    sampling: Sampling | None = None
    block_copy: Action[BlockCopy] | None = None
    speculation: OnArrival[Speculation] | None = None
    guidance: Guidance | None = None
    selection: Selection | None = None
    embedding: EmbeddingInput | None = None
    multimodal: OnArrival[Multimodal] | None = None
    parallel: OnArrival[ParallelInput] | None = None
    experts: Action[ExpertInput] | None = None
    position_offsets: PerToken[I32Matrix] | None = None
    """For multimodal RoPE: what a token's time, height and width add to its position."""
    recommendation: OnArrival[Recommendation] | None = None
    diffusion: OnArrival[Diffusion] | None = None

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

    def take(self, index: BatchIndex, **given: Any) -> Self:
        """A new batch of these sequences, tokens and rows, with every group to match.

        A keyword gives the value of the field of that name, in whichever group it is.
        """
        plan = take_plan(type(self))
        if not given.keys() <= plan.names:
            raise TypeError(f"a batch has no field {', '.join(given.keys() - plan.names)}")
        if "attention" not in given:
            given["attention"] = take_plan(AttentionInput).take(self.attention, index, given)
        if "meta" not in given:
            given["meta"] = BatchMeta.describe(self.meta.batch_id, given["attention"])
        if "embedding" not in given and not (self.embedding and self.embedding.states):
            # The default states go by place in the batch, which is about to change.
            states = given.setdefault("states", take_plan(States).take(self.states, index, given))
            if self.embedding is None:
                given["embedding"] = EmbeddingInput(states=states)
        taken: Self = plan.take(self, index, given)
        return taken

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


take_plan(ForwardInput)  # So that a field with no declaration fails at import.
_fields_of = operator.attrgetter(*(field.name for field in fields(ForwardInput)))


def validate(batch: ForwardInput, limits: WorkerInfo) -> None:
    """Raise ProtocolError, naming the field, unless the batch is consistent and within limits.

    Kernels trust every index that passes.
    """
    shape = _check_lengths(batch, limits)
    _check_tokens(batch, shape.num_tokens, limits)
    for value in _fields_of(batch):
        if isinstance(value, BatchGroup):
            value.check(shape, limits)
    lengths = shape.query_lens + shape.cached_lens
    _check_blocks(batch, batch.speculation.reach if batch.speculation else lengths, limits)


def _check_lengths(batch: ForwardInput, limits: WorkerInfo) -> BatchShape:
    attention, sequences = batch.attention, batch.meta.num_sequences
    check_limit("sequences", sequences, limits.max_num_seqs)
    check_range("query_lens", attention.query_lens, sequences, 0, limits.max_model_len)
    check_range("cached_lens", attention.cached_lens, sequences, 0, limits.max_model_len)
    check_range("logit_rows", batch.logit_rows, sequences, 0, limits.max_model_len)
    described = BatchMeta.describe(batch.meta.batch_id, attention)
    if batch.meta != described:
        raise ProtocolError(f"meta disagrees with the lengths, which give {described}")
    check_limit("tokens in one sequence", described.max_kv_len, limits.max_model_len)
    # A stopped sequence may ask for one row, and gets zeros.
    if np.count_nonzero(batch.logit_rows > np.maximum(attention.query_lens, 1)):
        raise ProtocolError("logit_rows exceeds a sequence's query length")
    tokens, rows = int(attention.query_lens.sum()), int(batch.logit_rows.sum())
    check_limit("logit rows", rows, limits.max_logit_rows)
    check_limit("tokens", tokens, limits.max_num_batched_tokens)
    lengths = (attention.query_lens, attention.cached_lens, batch.logit_rows)
    return BatchShape(sequences, tokens, rows, described.max_query_len, *lengths, batch.logits_only)


def _check_tokens(batch: ForwardInput, tokens: int, limits: WorkerInfo) -> None:
    query_lens = batch.attention.query_lens
    check_range("positions", batch.positions, tokens, 0, limits.max_model_len - 1)
    lowest = 0 if batch.logits_only else PENDING
    check_range("token_ids", batch.token_ids, tokens, lowest, limits.vocab_size - 1)
    if batch.meta.max_query_len > 1:
        pending = batch.token_ids == PENDING
        pending[(query_lens.cumsum() - query_lens)[query_lens > 0]] = False
        if np.count_nonzero(pending):
            raise ProtocolError("token_ids may be pending (-1) only at the start of a sequence")
    if batch.position_offsets is not None:
        check_position_offsets(batch.position_offsets, batch.positions, limits)


def _check_blocks(batch: ForwardInput, lengths: I32, limits: WorkerInfo) -> None:
    tables = batch.attention.block_tables
    check_range("block_tables", tables, batch.meta.num_sequences, 0, limits.num_blocks - 1)
    longest = _longest(lengths)
    if tables.shape[1] * limits.block_size < longest:
        raise ProtocolError(f"block_tables is too narrow for {longest} tokens")
    check_limit("block_tables columns", tables.shape[1], limits.max_model_len)
    padding = tables == PADDING_BLOCK
    if np.count_nonzero(padding):
        first = padding.argmax(axis=1)
        short = first * limits.block_size < lengths
        if np.count_nonzero(short & padding[np.arange(len(first)), first]):
            raise ProtocolError("block_tables puts a sequence's tokens in the padding block, 0")


@dataclass(frozen=True, slots=True)
class Acceptance:
    """One entry per sequence. Each accepted draft adds a row to those that it asked for."""

    drafted: I32
    accepted: I32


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
    """By layer and physical expert, over all ranks."""
    preloaded: bool = False
    """Whether every rank is ready to activate the layer to preload."""
    times: StepTimes = field(default=StepTimes(), compare=False)
    recommendations: tuple[RecommendedItems, ...] = ()
    """One for each search."""
    images: tuple[DiffusionOutput, ...] = ()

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
