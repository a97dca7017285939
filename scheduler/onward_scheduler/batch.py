"""One step's budget, and the `ForwardInput` that it is spent on."""

import functools
import math
from array import array

import numpy as np

from onward_protocol.arrays import I32, I32Matrix
from onward_protocol.diffusion import Diffusion, DiffusionStart
from onward_protocol.embedding import EmbeddingInput, StateCopy, States
from onward_protocol.forward import (
    PENDING,
    AttentionInput,
    BatchMeta,
    BlockCopy,
    ForwardInput,
    Speculation,
)
from onward_protocol.guidance import Guidance, GuideStart
from onward_protocol.limits import WorkerInfo
from onward_protocol.multimodal import Multimodal
from onward_protocol.recommendation import Recommendation
from onward_protocol.requests import PrefillStart
from onward_protocol.sampling import SAMPLE
from onward_protocol.selection import Selection
from onward_scheduler.media import StepMedia
from onward_scheduler.prefix_cache import CachedBlock, Tokens
from onward_scheduler.sequence import Sequence, SequenceSlots

_EXTRA_BYTES = 16 << 20
"""For media, and the prefixes and parts of new sequences, so that a batch fits in a frame."""
_MIN_PART_BYTES = _EXTRA_BYTES // 128
"""Charged for any part that a batch carries, since it also takes room in the message's header."""


class Batch:
    def __init__(self, limits: WorkerInfo, table: SequenceSlots, *, logits_only: bool) -> None:
        self.limits, self.table, self.logits_only = limits, table, logits_only
        self.tokens_left = limits.max_num_batched_tokens
        self.rows_left = limits.max_logit_rows
        self.bytes_left = _EXTRA_BYTES
        self.sequences: list[Sequence] = []
        self.row_counts: list[int] = []
        self.admitted: dict[int, Tokens] = {}
        """The cached tokens of each sequence that is new to its slot, by index."""
        self.copies: list[tuple[CachedBlock, CachedBlock]] = []
        self.restores: list[tuple[int, int]] = []
        self.saves: list[tuple[int, int]] = []
        """Like `restores`, pairs of state ids: from, and to."""
        self.media: StepMedia | None = None
        self.max_images = math.inf
        self.chunks: list[range] = []
        """The positions of each prefill chunk. They follow the decodes."""
        self.discarded: set[Sequence] = set()
        """Their rows follow one that must be run again."""
        self._slots: list[int] = []
        self._cached_lens: list[int] = []
        self._query_lens: list[int] = []
        self._positions: list[int] = []
        self._token_ids: Tokens = array("i")
        self._targets: Tokens = array("i")

    @property
    def has_room(self) -> bool:
        return self.tokens_left > 0 and self.rows_left > 0

    @property
    def has_room_for_media(self) -> bool:
        images = len(self.media.images) if self.media else 0
        return self.bytes_left > 0 and images < self.max_images

    @property
    def speculates(self) -> bool:
        return bool(self.limits.max_drafts) and not self.logits_only

    @functools.cached_property
    def slots(self) -> I32:
        """Once the batch is full."""
        return _int32(self._slots)

    def would_chunk(self, sequence: Sequence) -> bool:
        """Whether it is a prompt that must stay whole, and has to wait for another step."""
        limit = self.limits.batching.whole_prompts_up_to
        spent = len(self._token_ids)
        return limit is not None and spent > 0 and spent + len(sequence.tokens) > limit

    def admit(self, sequence: Sequence) -> None:
        """The next sequence to be added is new to its slot."""
        prefix = self.admitted[len(self.sequences)] = sequence.tokens[: sequence.computed]
        self.bytes_left -= 2 * len(prefix) * prefix.itemsize
        for part in sequence.request.parts:
            if part is not sequence.request.sampling:
                self.bytes_left -= max(part.nbytes, _MIN_PART_BYTES)

    def add_chunk(self, sequence: Sequence, max_tokens: int) -> None:
        start, longest = sequence.computed, self.limits.batching.longest_chunk
        to_saves = (point - start for point in sequence.save_points)
        self.add(sequence, min(max_tokens, longest, self.tokens_left, *to_saves))
        self.chunks.append(range(start, sequence.computed))

    def add_pending(self, sequences: list[Sequence]) -> None:
        """A batch in flight samples the next token of each, and leaves it in its slot."""
        starts, ones = [sequence.computed for sequence in sequences], [1] * len(sequences)
        for sequence in sequences:
            sequence.computed = sequence.next_row = sequence.computed + 1
        self.tokens_left -= len(sequences)
        self.rows_left -= len(sequences)
        self.sequences += sequences
        self.row_counts += ones
        self._slots += [sequence.slot for sequence in sequences]
        self._cached_lens += starts
        self._query_lens += ones
        self._positions += starts
        self._token_ids += array("i", [PENDING]) * len(sequences)
        self._targets += array("i", [SAMPLE]) * len(sequences)

    def add(self, sequence: Sequence, max_tokens: int = 1) -> None:
        """Compute as many of the sequence's known tokens as the budget of rows allows."""
        start, tokens = sequence.computed, sequence.tokens
        affordable = min(start + max_tokens, sequence.next_row + self.rows_left)
        stop = min(sequence.known, affordable)
        if sequence.media is not None:
            place = (len(self.sequences), len(self._token_ids), range(start, stop))
            self.media = self.media or StepMedia()
            stop, size = self.media.add(sequence.media, *place, self.bytes_left, self.max_images)
            self.bytes_left -= size
        count, rows = stop - start, max(stop - sequence.next_row, 0)
        self._token_ids += tokens[start:stop]
        self._positions += range(start, stop)
        self._targets += tokens[sequence.next_row + 1 : stop + 1]
        if stop == len(tokens):
            self._targets.append(SAMPLE)
        sequence.computed += count
        sequence.next_row += rows
        self.tokens_left -= count
        # After a crash, an image's first steps have no rows, and take as long as ever.
        self.rows_left -= (count if sequence.request.diffusion else rows) * sequence.row_cost
        self.sequences.append(sequence)
        self.row_counts.append(rows)
        self._slots.append(sequence.slot)
        self._cached_lens.append(start)
        self._query_lens.append(count)

    def attention(self) -> AttentionInput:
        table, slots = self.table, self.slots
        if self.speculates:
            last = int(table.reach.take(slots).max()) - 1
        else:
            last = max(self._positions, default=0)
        tables = table.block_tables[slots, : last // self.limits.block_size + 1]
        return AttentionInput(_int32(self._query_lens), _int32(self._cached_lens), tables)

    def build(self, batch_id: int, attention: AttentionInput) -> ForwardInput:
        """Each optional group has a function below, which gives None if the step has no need."""
        sampled = not self.logits_only
        return ForwardInput(
            token_ids=_int32(self._token_ids),
            positions=_int32(self._positions),
            logit_rows=_int32(self.row_counts),
            meta=BatchMeta.describe(batch_id, attention),
            attention=attention,
            sampling=self.table.sampling(self.slots, _int32(self._targets)) if sampled else None,
            block_copy=_block_copy(self),
            speculation=_speculation(self),
            guidance=_guidance(self),
            selection=_selection(self),
            embedding=_embedding(self),
            multimodal=_multimodal(self),
            position_offsets=_position_offsets(self, attention),
            recommendation=_recommendation(self),
            diffusion=_diffusion(self),
        )

    def prefill_start(self) -> PrefillStart | None:
        if not self.chunks:
            return None
        ids = np.array([sequence.id for sequence in self.sequences[-len(self.chunks) :]], np.int64)
        return PrefillStart(ids, _int32([chunk.start for chunk in self.chunks]))


def _block_copy(batch: Batch) -> BlockCopy | None:
    pairs = [(source.id, destination.id) for source, destination in batch.copies]
    return BlockCopy(*np.array(pairs, np.int32).T) if pairs else None


def _speculation(batch: Batch) -> Speculation | None:
    if not batch.speculates:
        return None
    prefixes = array("i", b"".join(batch.admitted.values()))
    reach = batch.table.reach.take(batch.slots)
    return Speculation(reach, _int32(list(batch.admitted)), _int32(prefixes))


def _guidance(batch: Batch) -> Guidance | None:
    guided = batch.table.is_guided.take(batch.slots).nonzero()[0]
    vacated, batch.table.vacated = batch.table.vacated, []
    if not (len(guided) or vacated):
        return None
    starts = [
        GuideStart(index, processors, _int32(prefix), hash(batch.sequences[index].tenant))
        for index, prefix in batch.admitted.items()
        if (processors := batch.sequences[index].request.logits_processors)
    ]
    return Guidance(guided.astype(np.int32), tuple(starts), _int32(vacated))


def _selection(batch: Batch) -> Selection | None:
    queries = [s.request.query for s in batch.sequences] if batch.logits_only else []
    if not any(queries):
        return None
    top_k, row = np.zeros(sum(batch.row_counts), np.int32), 0
    picks = np.zeros((len(top_k), max(q.picks.shape[1] for q in queries if q)), np.int32)
    for sequence, query, rows in zip(batch.sequences, queries, batch.row_counts, strict=True):
        if query is not None:
            stop = len(query.picks) - (sequence.end - sequence.next_row)
            top_k[row : row + rows] = query.top_k
            picks[row : row + rows, : query.picks.shape[1]] = query.picks[stop - rows : stop]
        row += rows
    return Selection(top_k, picks, whole_rows=not all(queries))


def _embedding(batch: Batch) -> EmbeddingInput | None:
    sequences, limits = batch.sequences, batch.limits
    inputs = batch.media.input_embeddings() if batch.media else None
    states = next_tokens = second_texts = None
    if limits.num_states:
        ids = _int32([sequence.state_id for sequence in sequences])
        states = States(ids, _state_copy(batch.restores), _state_copy(batch.saves))
    if limits.needs_next_tokens:
        next_tokens = _int32([_next_token(sequence) for sequence in sequences])
    if limits.pooling:
        second_texts = _int32([sequence.request.second_text for sequence in sequences])
    parts = (inputs, states, next_tokens, second_texts)
    return None if all(part is None for part in parts) else EmbeddingInput(*parts)


def _multimodal(batch: Batch) -> Multimodal | None:
    return Multimodal(tuple(batch.media.images)) if batch.media and batch.media.images else None


def _position_offsets(batch: Batch, attention: AttentionInput) -> I32Matrix | None:
    if not batch.limits.takes_images:
        return None
    offsets, first = None, 0
    lengths = zip(attention.cached_lens.tolist(), attention.query_lens.tolist(), strict=True)
    for sequence, (start, count) in zip(batch.sequences, lengths, strict=True):
        if (own := sequence.request.position_offsets) is not None:
            if offsets is None:
                offsets = np.zeros((attention.query_lens.sum(), 3), np.int32)
            offsets[first : first + count] = own.take(range(start, start + count), 0, mode="clip")
        first += count
    return offsets


def _recommendation(batch: Batch) -> Recommendation | None:
    if not batch.limits.recommender:
        return None
    rows = zip(batch.sequences, batch.row_counts, strict=True)
    return Recommendation(tuple(s.request.search for s, n in rows if n and s.request.search))


def _diffusion(batch: Batch) -> Diffusion | None:
    if not batch.limits.diffusion:
        return None
    starts = [
        DiffusionStart(index, params)
        for index in batch.admitted
        if (params := batch.sequences[index].request.diffusion)
    ]
    return Diffusion(batch.slots, tuple(starts))


def _next_token(sequence: Sequence) -> int:
    known = sequence.computed < len(sequence.tokens)
    return sequence.tokens[sequence.computed] if known else SAMPLE


def _state_copy(pairs: list[tuple[int, int]]) -> StateCopy | None:
    return StateCopy(*np.array(pairs, np.int32).T) if pairs else None


def _int32(values: "list[int] | Tokens") -> I32:
    return np.array(values, np.int32)
