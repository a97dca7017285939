"""One step's budget, and the `ForwardInput` that it is spent on."""

import functools
from array import array

import numpy as np

from onward_protocol.arrays import I32
from onward_protocol.forward import PENDING, AttentionInput, BatchMeta, ForwardInput
from onward_protocol.limits import WorkerInfo
from onward_protocol.requests import PrefillStart
from onward_protocol.sampling import SAMPLE
from onward_scheduler.media import StepMedia
from onward_scheduler.prefix_cache import CachedBlock, Tokens
from onward_scheduler.sequence import Sequence
from onward_scheduler.slots import SlotTable

_EXTRA_BYTES = 16 << 20
"""For media, and the prefixes and parts that newcomers bring, so that a batch fits in a frame."""
_LEAST_PART_BYTES = _EXTRA_BYTES // 128
"""Charged for any part that a batch carries, since it also takes room in the message's header."""


class Batch:
    def __init__(self, limits: WorkerInfo, table: SlotTable, *, logits_only: bool) -> None:
        self.limits, self.table, self.logits_only = limits, table, logits_only
        self.tokens_left = limits.max_num_batched_tokens
        self.rows_left = limits.max_logit_rows
        self.bytes_left = _EXTRA_BYTES
        self.sequences: list[Sequence] = []
        self.row_counts: list[int] = []
        self.newcomers: dict[int, Tokens] = {}
        """The cached tokens of each sequence that is new to its slot, by index."""
        self.copies: list[tuple[CachedBlock, CachedBlock]] = []
        self.restores: list[tuple[int, int]] = []
        self.saves: list[tuple[int, int]] = []
        """Like `restores`, pairs of state ids: from, and to."""
        self.media = StepMedia()
        self.chunks: list[range] = []
        """The positions of each piece of a prompt that it reads. They follow the decodes."""
        self.void: set[Sequence] = set()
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
    def speculates(self) -> bool:
        return bool(self.limits.max_drafts) and not self.logits_only

    @functools.cached_property
    def slots(self) -> I32:
        """Once the batch is full."""
        return int32(self._slots)

    def would_cut(self, sequence: Sequence) -> bool:
        """Whether it is a prompt that must stay whole, and has to wait for another step."""
        most = self.limits.batching.whole_prompts_up_to
        spent = len(self._token_ids)
        return most is not None and spent > 0 and spent + len(sequence.tokens) > most

    def introduce(self, sequence: Sequence) -> None:
        """The next sequence to be added is new to its slot."""
        prefix = self.newcomers[len(self.sequences)] = sequence.tokens[: sequence.computed]
        self.bytes_left -= 2 * len(prefix) * prefix.itemsize
        for part in sequence.request.parts:
            if part is not sequence.request.sampling:
                self.bytes_left -= max(part.nbytes, _LEAST_PART_BYTES)

    def add_chunk(self, sequence: Sequence, most_tokens: int) -> None:
        start, longest = sequence.computed, self.limits.batching.longest_chunk
        to_saves = (point - start for point in sequence.save_points)
        self.add(sequence, min(most_tokens, longest, self.tokens_left, *to_saves))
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
        stop = min(sequence.known, affordable)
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
        # After a crash, an image's first steps have no rows, and take as long as ever.
        self.rows_left -= (count if sequence.request.diffusion else rows) * sequence.row_cost
        self.sequences.append(sequence)
        self.row_counts.append(rows)
        self._slots.append(sequence.slot)
        self._cached_lens.append(start)
        self._query_lens.append(count)

    def build(self, batch_id: int) -> ForwardInput:
        """With the groups that every step has. `groups.py` adds the others."""
        table, slots = self.table, self.slots
        if self.speculates:
            last = int(table.reach.take(slots).max()) - 1
        else:
            last = max(self._positions, default=0)
        tables = table.block_tables[slots, : last // self.limits.block_size + 1]
        attention = AttentionInput(int32(self._query_lens), int32(self._cached_lens), tables)
        return ForwardInput(
            token_ids=int32(self._token_ids),
            positions=int32(self._positions),
            logit_rows=int32(self.row_counts),
            meta=BatchMeta.describe(batch_id, attention),
            attention=attention,
            sampling=None if self.logits_only else table.sampling(slots, int32(self._targets)),
        )

    def reading(self) -> PrefillStart | None:
        if not self.chunks:
            return None
        ids = np.array([sequence.id for sequence in self.sequences[-len(self.chunks) :]], np.int64)
        return PrefillStart(ids, int32([chunk.start for chunk in self.chunks]))


def int32(values: "list[int] | Tokens") -> I32:
    return np.array(values, np.int32)
