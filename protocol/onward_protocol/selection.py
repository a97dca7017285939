"""A few values from each row of logits, instead of the whole."""

from dataclasses import dataclass

import numpy as np

from onward_protocol.arrays import (
    F32,
    I32,
    F32Matrix,
    I32Matrix,
    PerBatch,
    PerRow,
)
from onward_protocol.errors import ProtocolError
from onward_protocol.limits import (
    BatchGroup,
    BatchShape,
    RequestPart,
    RequestShape,
    WorkerInfo,
    check_limit,
    check_range,
)

MAX_SELECTED = 1024


@dataclass(frozen=True, slots=True)
class LogitQuery(RequestPart):
    """Asks for part of each row of logits, and its log-sum-exp, instead of the whole."""

    top_k: int
    picks: I32Matrix
    """Tokens whose logits are wanted: at least a row for each, the last for the prompt's last."""

    def check(self, request: RequestShape, limits: WorkerInfo) -> None:
        if not request.logits_only:
            raise ProtocolError("a logit query excludes sampling")
        rows = request.prompt_rows
        _check(np.full(rows, self.top_k), self.picks[-rows:], rows, limits)


@dataclass(frozen=True, slots=True)
class Selection(BatchGroup):
    """Asks for a few values from each row of a logits-only batch."""

    top_k: PerRow[I32]
    picks: PerRow[I32Matrix]
    """The tokens whose logits are wanted."""
    whole_rows: PerBatch[bool] = False
    """Whether the rows themselves are wanted too."""

    def check(self, batch: BatchShape, limits: WorkerInfo) -> None:
        if not batch.logits_only:
            raise ProtocolError("selection needs a logits-only batch")
        _check(self.top_k, self.picks, batch.num_rows, limits)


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
