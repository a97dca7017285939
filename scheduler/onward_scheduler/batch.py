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
    Speculation,
)
from onward_scheduler.prefix_cache import Block, Tokens
from onward_scheduler.sequence import Sequence
from onward_scheduler.slots import SlotTable


class Batch:
    def __init__(self, limits: WorkerInfo, *, logits_only: bool) -> None:
        self.logits_only = logits_only
        self.tokens_left = limits.max_num_batched_tokens
        self.rows_left = limits.max_logit_rows
        self.sequences: list[Sequence] = []
        self.row_counts: list[int] = []
        self.copies: list[tuple[Block, Block]] = []
        self._block_size = limits.block_size
        self._speculative = bool(limits.max_drafts) and not logits_only
        self._admitted: list[int] = []
        self._prefix_ids: Tokens = array("i")
        self._slots: list[int] = []
        self._cached_lens: list[int] = []
        self._query_lens: list[int] = []
        self._positions: list[int] = []
        self._token_ids: Tokens = array("i")
        self._targets: Tokens = array("i")

    def admit(self, sequence: Sequence) -> None:
        """Like `add`, for a sequence that is new to its slot."""
        if self._speculative:
            self._admitted.append(len(self.sequences))
            self._prefix_ids += sequence.tokens[: sequence.computed]
        self.add(sequence)

    def add(self, sequence: Sequence) -> None:
        """Compute as many of the sequence's remaining tokens as both budgets allow."""
        start, tokens = sequence.computed, sequence.tokens
        if start >= len(tokens):
            # A batch in flight samples this token, and leaves it in the sequence's slot.
            count = rows = 1
            self._token_ids.append(PENDING)
            self._positions.append(start)
            self._targets.append(SAMPLE)
        else:
            affordable = min(start + self.tokens_left, sequence.next_row + self.rows_left)
            stop = min(len(tokens), sequence.end, affordable)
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
        speculation, last = None, max(self._positions)
        if self._speculative:
            reach = table.reach.take(slots)
            speculation = Speculation(reach, _int32(self._admitted), _int32(self._prefix_ids))
            last = int(reach.max()) - 1
        width = last // self._block_size + 1
        attention = AttentionInput(query_lens, cached_lens, table.block_tables[slots, :width])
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
        )


def _int32(values: "list[int] | Tokens") -> I32:
    return np.array(values, np.int32)
