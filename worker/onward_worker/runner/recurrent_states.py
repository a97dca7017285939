"""The recurrent states of linear-attention layers, and how far each may advance.

A state cannot give a token back, as a page can. So it takes in only tokens that are settled, and
the layers keep the inputs of later ones, to go over them again in the next step.
"""

import copy
import dataclasses
from typing import Self

import numpy as np
import torch

from onward_protocol.arrays import I32
from onward_protocol.embedding import PADDING_STATE, StateCopy
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import ForwardInput
from onward_protocol.sampling import SAMPLE
from onward_worker.kernels.layout import Arrays
from onward_worker.kernels.operands import MAX_STATE_LAG, StateRows

NO_STATE_ROWS = {field.name: np.zeros(0, np.int32) for field in dataclasses.fields(StateRows)}
_GUIDED_LAG = 2
"""A row that its grammar defers runs again, and the step after it may be under way by then."""


class RecurrentStates:
    def __init__(self, count: int, shape: tuple[int, int], device: torch.device) -> None:
        self.memory = torch.empty(count, *shape, device=device)
        self.memory[: PADDING_STATE + 1] = 0
        self._advances = True
        self._held = np.zeros(count, np.int32)

    def for_drafts(self) -> Self:
        """A view of the same states, whose steps leave them where they are."""
        view = copy.copy(self)
        view._advances = False
        return view

    def restore(self, batch: ForwardInput) -> None:
        self._copy(batch.states.restores)

    def rows(self, batch: ForwardInput) -> Arrays:
        ids, cached = batch.states.ids, batch.attention.cached_lens
        held = np.where((ids == PADDING_STATE) | (cached == 0), cached, self._held[ids])
        if np.count_nonzero((cached < held) | (cached > held + MAX_STATE_LAG)):
            raise ProtocolError("a recurrent state does not hold its sequence's cached tokens")
        advances = (ids != PADDING_STATE) & (batch.attention.query_lens > 0) & self._advances
        settled = np.where(advances, np.maximum(_settled(batch), held), held)
        return {"state_ids": ids, "held": held, "settled": settled}

    def advance(self, batch: ForwardInput) -> None:
        """The batch's step has been launched."""
        rows = self.rows(batch)
        self._held[rows["state_ids"]] = rows["settled"]
        self._copy(batch.states.saves)

    def _copy(self, ids: StateCopy | None) -> None:
        if ids is not None:
            for source, into in zip(ids.sources.tolist(), ids.destinations.tolist(), strict=True):
                self.memory[into], self._held[into] = self.memory[source], self._held[source]


def _settled(batch: ForwardInput) -> I32:
    """Every token up to a sequence's first sampled row is real. Those after it are drafts."""
    ends = batch.attention.cached_lens + batch.attention.query_lens
    if batch.sampling is None:
        return ends
    owners = np.arange(len(ends)).repeat(batch.logit_rows)
    samples = np.bincount(owners[batch.sampling.targets == SAMPLE], minlength=len(ends))
    ends -= np.maximum(samples - 1, 0)
    if batch.guidance is not None:
        guided = batch.guidance.sequences
        ends[guided] -= _GUIDED_LAG * (samples[guided] > 0)
    return ends
