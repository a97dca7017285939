"""The slot table: each running sequence's tokens for this step, kept on the device.

A sampled token stays there until its sequence's next step, so the scheduler can build that step
without knowing it.
"""

import numpy as np
import torch

from onward_protocol.forward import PENDING, ForwardInput
from onward_protocol.limits import WorkerInfo
from onward_protocol.sampling import SAMPLE
from onward_worker.kernels import layout
from onward_worker.runner import buckets, derive


class SlotTable:
    """Rows from `first_spare` on serve sequences that keep nothing between steps."""

    def __init__(self, limits: WorkerInfo, device: torch.device) -> None:
        self.first_spare, self._width = limits.max_num_seqs, limits.max_num_batched_tokens
        shape = (self.first_spare + buckets.most_sequences(limits) + 1, self._width)
        self.input_ids = torch.empty(shape, dtype=torch.int32, device=device)
        self.input_ids[:, 0] = 0
        self.nowhere = self.input_ids.numel() - 1
        """The cell that takes unwanted writes."""

    def cells(self, batch: ForwardInput, packed: layout.Arrays) -> layout.Arrays:
        """Each sequence's slot, and where the known tokens and its last row's sample go."""
        rows = packed["batch_id_per_row"]
        if batch.sampling is None:
            slots = self.first_spare + np.arange(batch.meta.num_sequences, dtype=np.int32)
            kept = np.zeros(len(rows), bool)
        else:
            slots, kept = batch.sampling.slots, batch.sampling.targets == SAMPLE
            if batch.meta.max_query_len > 1:
                kept &= derive.later_rows(packed) == 0
        starts = slots * self._width
        known = starts[packed["batch_id_per_token"]] + layout.columns(packed)
        return {
            "slots": slots,
            "token_cells": np.where(batch.token_ids == PENDING, self.nowhere, known),
            "sample_cells": np.where(kept, starts[rows], self.nowhere),
        }
