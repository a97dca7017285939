"""Steps that validate draft tokens."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from onward_protocol.arrays import I32
from onward_protocol.bounds import BatchGroup, check_range
from onward_protocol.errors import ProtocolError

if TYPE_CHECKING:
    from onward_protocol.control import WorkerInfo
    from onward_protocol.forward import ForwardInput

MAX_DRAFTS = 15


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

    def check(self, batch: ForwardInput, limits: WorkerInfo) -> None:
        sequences, attention, admitted = batch.meta.num_sequences, batch.attention, self.admitted
        if batch.logits_only or not limits.max_drafts:
            raise ProtocolError("speculation needs a sampled batch and a worker that speculates")
        check_range("reach", self.reach, sequences, 1, limits.max_model_len)
        if np.count_nonzero(self.reach < attention.cached_lens + attention.query_lens):
            raise ProtocolError("reach is less than a sequence's length")
        check_range("admitted", admitted, min(len(admitted), sequences), 0, sequences - 1)
        cached = int(attention.cached_lens[admitted].sum()) if len(admitted) else 0
        check_range("prefix_ids", self.prefix_ids, cached, 0, limits.vocab_size - 1)


@dataclass(frozen=True, slots=True)
class Acceptance:
    """One entry per sequence. Each accepted draft adds a row to those that it asked for."""

    drafted: I32
    accepted: I32
