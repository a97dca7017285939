"""What the guides of one step do to its rows of logits."""

from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from onward_protocol.arrays import I32
from onward_protocol.sampling import DEFERRED
from onward_worker.kernels import ops
from onward_worker.kernels.collectives import RankGroup
from onward_worker.tasks.generate.guidance.guide import Guide


class Steering:
    def __init__(self, targets: I32) -> None:
        self.targets = targets.copy()
        """In place of the batch's."""
        self.masks: dict[int, I32] = {}
        """By row."""
        self._sources: dict[int, tuple[Guide, int]] = {}
        """Of each mask: the guide, and its length then."""
        self._changed_rows, self._tokens = array("i"), array("i")
        self._scales, self._shifts = array("f"), array("f")

    def add(self, row: int, guide: Guide, deadline: float) -> None:
        penalties = guide.penalties
        self._changed_rows += array("i", [row]) * len(penalties.tokens)
        self._tokens += penalties.tokens
        self._scales += penalties.scales
        self._shifts += penalties.shifts
        if isinstance(mask := guide.mask(deadline), int):
            self.targets[row] = mask  # A row's target comes back as its token.
        elif mask is not None:
            self.masks[row], self._sources[row] = mask, (guide, guide.length)

    def agree(self, ranks: RankGroup) -> None:
        """A row that one rank defers, all must."""
        self.targets = ranks.least(self.targets)
        for row, (guide, length) in self._sources.items():
            if self.targets.item(row) == DEFERRED:
                guide.defer(length)

    def apply(self, logits: Tensor, upload: Callable[[NDArray[Any]], Tensor]) -> None:
        """Changes the float32 logits in place."""
        if self._tokens:
            changes = (self._changed_rows, self._tokens, self._scales, self._shifts)
            rows, tokens, scales, shifts = (upload(np.asarray(values)) for values in changes)
            old = logits[rows, tokens]
            logits[rows, tokens] = torch.where(old > 0, old / scales, old * scales) + shifts
        if self.masks:
            masked_rows, masks = np.array([*self.masks], np.int32), np.stack([*self.masks.values()])
            ops.mask_logits(logits, upload(masked_rows), upload(masks))
