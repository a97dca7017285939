"""One step's budget, and the `ForwardInput` that it is spent on."""

from array import array

import numpy as np

from onward_protocol.arrays import I32
from onward_protocol.control import WorkerInfo
from onward_protocol.forward import (
    PENDING,
    SAMPLE,
    AttentionInput,
    BatchMeta,
    BlockCopy,
    ForwardInput,
    Selection,
    Speculation,
)
from onward_protocol.guidance import Guidance, GuideStart
from onward_protocol.requests import Reading
from onward_scheduler.media import StepMedia
from onward_scheduler.prefix_cache import Block, Tokens
from onward_scheduler.sequence import Sequence
from onward_scheduler.slots import SlotTable

_EXTRA_BYTES = 16 << 20
"""For media, and the prefixes and rules that newcomers bring, so that a batch fits in a frame."""
_LEAST_RULE_BYTES = _EXTRA_BYTES // 128
"""Charged for any rules, since each set also takes room in the message's header."""


class Batch:
    def __init__(self, limits: WorkerInfo, *, logits_only: bool) -> None:
        self.logits_only = logits_only
        self.tokens_left = limits.max_num_batched_tokens
        self.rows_left = limits.max_logit_rows
        self.bytes_left = _EXTRA_BYTES
        self.sequences: list[Sequence] = []
        self.row_counts: list[int] = []
        self.copies: list[tuple[Block, Block]] = []
        self.restores: list[tuple[int, int]] = []
        self.saves: list[tuple[int, int]] = []
        """Like `restores`, pairs of state ids: from, and to."""
        self.media = StepMedia()
        self.chunks: list[range] = []
        """The positions of each piece of a prompt that it reads. They follow the decodes."""
        self.void: set[Sequence] = set()
        """Their rows follow one that must be run again."""
        self._block_size = limits.block_size
        self._speculative = bool(limits.max_drafts) and not logits_only
        self._admitted: list[int] = []
        self._prefix_ids: Tokens = array("i")
        self._guide_starts: list[GuideStart] = []
        self._slots: list[int] = []
        self._cached_lens: list[int] = []
        self._query_lens: list[int] = []
        self._positions: list[int] = []
        self._token_ids: Tokens = array("i")
        self._targets: Tokens = array("i")

    def introduce(self, sequence: Sequence) -> None:
        """The next sequence to be added is new to its slot."""
        index, prefix = len(self.sequences), sequence.tokens[: sequence.computed]
        self._admitted.append(index)
        self.bytes_left -= 2 * len(prefix) * prefix.itemsize
        if self._speculative:
            self._prefix_ids += prefix
        if sequence.rules is not None:
            self._guide_starts.append(GuideStart(index, sequence.rules, _int32(prefix)))
            self.bytes_left -= max(sequence.rules.nbytes, _LEAST_RULE_BYTES)

    def add_chunk(self, sequence: Sequence, most_tokens: int) -> None:
        start = sequence.computed
        to_saves = (point - start for point in sequence.save_points)
        self.add(sequence, min(most_tokens, self.tokens_left, *to_saves))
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

    def add(self, sequence: Sequence, most_tokens: int = 1) -> None:
        """Compute as many of the sequence's known tokens as the budget of rows allows."""
        start, tokens = sequence.computed, sequence.tokens
        affordable = min(start + most_tokens, sequence.next_row + self.rows_left)
        stop = min(len(tokens), sequence.end, affordable)
        if sequence.media is not None:
            place = (len(self.sequences), len(self._token_ids), range(start, stop))
            stop, size = self.media.add(sequence.media, *place, self.bytes_left)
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
        self.rows_left -= rows
        self.sequences.append(sequence)
        self.row_counts.append(rows)
        self._slots.append(sequence.slot)
        self._cached_lens.append(start)
        self._query_lens.append(count)

    def build(self, batch_id: int, table: SlotTable) -> ForwardInput:
        slots = _int32(self._slots)
        query_lens, cached_lens = _int32(self._query_lens), _int32(self._cached_lens)
        speculation, last = None, max(self._positions, default=0)
        if self._speculative:
            reach = table.reach.take(slots)
            speculation = Speculation(reach, _int32(self._admitted), _int32(self._prefix_ids))
            last = int(reach.max()) - 1
        width = last // self._block_size + 1
        attention = AttentionInput(query_lens, cached_lens, table.block_tables[slots, :width])
        guided = table.has_rules.take(slots).nonzero()[0].astype(np.int32)
        block_copy = None
        if self.copies:
            block_copy = BlockCopy(
                sources=_int32([source.id for source, _ in self.copies]),
                destinations=_int32([destination.id for _, destination in self.copies]),
            )
        return ForwardInput(
            token_ids=_int32(self._token_ids),
            positions=_int32(self._positions),
            logit_rows=_int32(self.row_counts),
            meta=BatchMeta.describe(batch_id, attention),
            attention=attention,
            sampling=None if self.logits_only else table.sampling(slots, _int32(self._targets)),
            block_copy=block_copy,
            speculation=speculation,
            guidance=Guidance(guided, tuple(self._guide_starts)) if len(guided) else None,
            selection=self._selection() if self.logits_only else None,
            multimodal=self.media.multimodal(),
        )

    def reading(self) -> Reading | None:
        if not self.chunks:
            return None
        ids = np.array([sequence.id for sequence in self.sequences[-len(self.chunks) :]], np.int64)
        return Reading(ids, _int32([chunk.start for chunk in self.chunks]))

    def _selection(self) -> Selection | None:
        queries = [sequence.query for sequence in self.sequences if sequence.query is not None]
        if not queries:
            return None
        top_k, row = np.zeros(sum(self.row_counts), np.int32), 0
        picks = np.zeros((len(top_k), max(query.picks.shape[1] for query in queries)), np.int32)
        for sequence, rows in zip(self.sequences, self.row_counts, strict=True):
            if (query := sequence.query) is not None:
                stop = len(query.picks) - (sequence.end - sequence.next_row)
                top_k[row : row + rows] = query.top_k
                picks[row : row + rows, : query.picks.shape[1]] = query.picks[stop - rows : stop]
            row += rows
        return Selection(top_k, picks, whole_rows=len(queries) < len(self.sequences))


def _int32(values: "list[int] | Tokens") -> I32:
    return np.array(values, np.int32)
