"""A few values from each row of logits, instead of the whole."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from onward_protocol.arrays import F32, I32, F32Matrix, I32Matrix
from onward_protocol.bounds import BatchGroup, RequestPart, check_limit, check_range
from onward_protocol.errors import ProtocolError

if TYPE_CHECKING:
    from onward_protocol.control import WorkerInfo
    from onward_protocol.forward import ForwardInput
    from onward_protocol.requests import Submit

MAX_SELECTED = 1024


@dataclass(frozen=True, slots=True)
class LogitQuery(RequestPart):
    """Asks for part of each row of logits, and its log-sum-exp, instead of the whole."""

    top_k: int
    picks: I32Matrix
    """Tokens whose logits are wanted: at least a row for each, the last for the prompt's last."""

    def check(self, request: Submit, limits: WorkerInfo) -> None:
        if request.sampling is not None:
            raise ProtocolError("a logit query excludes sampling")
        rows = len(request.prompt) - request.first_row
        _check(np.full(rows, self.top_k), self.picks[-rows:], rows, limits)


@dataclass(frozen=True, slots=True)
class Selection(BatchGroup):
    """Asks for a few values from each row of a logits-only batch. One entry per logit row."""

    top_k: I32
    picks: I32Matrix
    """The tokens whose logits are wanted."""
    whole_rows: bool = False
    """Whether the rows themselves are wanted too."""

    def check(self, batch: ForwardInput, limits: WorkerInfo) -> None:
        if not batch.logits_only:
            raise ProtocolError("selection needs a logits-only batch")
        _check(self.top_k, self.picks, int(batch.logit_rows.sum()), limits)


@dataclass(frozen=True, slots=True)
class Selected:
    """One entry per logit row. A row's entries beyond its own `top_k` are zeros."""

    top_tokens: I32Matrix
    """Largest logit first."""
    top_logits: F32Matrix
    picked_logits: F32Matrix
    log_sum_exp: F32
    """Of the whole row. A logit less this is a logprob."""


def _check(top_k: I32, picks: I32Matrix, rows: int, limits: WorkerInfo) -> None:
    check_range("top_k", top_k, rows, 0, min(MAX_SELECTED, limits.vocab_size))
    check_range("picks", picks, rows, 0, limits.vocab_size - 1)
    check_limit("picks in a row", picks.shape[1], MAX_SELECTED)
