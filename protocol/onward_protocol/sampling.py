"""How tokens are sampled: for a request, for a batch, and the scores that come back."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from onward_protocol.arrays import (
    F32,
    I32,
    I64,
    F32Matrix,
    I32Matrix,
    Padding,
    PerRow,
    PerSequence,
)
from onward_protocol.errors import ProtocolError
from onward_protocol.limits import (
    BatchGroup,
    BatchShape,
    RequestPart,
    RequestShape,
    WorkerInfo,
    check_range,
    check_value,
)

SAMPLE = -1
"""As a row's target: sample a token instead of scoring a given one."""
NOT_FINITE = -1
"""As a row's output token: its logits were NaN or infinite."""
NOT_FINITE_REASON = "the model produced logits that are NaN or infinite"
DEFERRED = -2
"""As a row's output token: its grammar was not ready, so the row must be run again."""
DEAD_END = -3
"""As a row's output token: its grammar failed, or allows no token."""
NO_LOGPROBS = -1
MAX_LOGPROBS = 20

SETTINGS: dict[str, tuple[type[np.number], float, float]] = {
    "temperature": (np.float32, 0, float(np.finfo(np.float32).max)),
    "top_k": (np.int32, 0, 2**31 - 1),
    "top_p": (np.float32, 0, 1),
    "min_p": (np.float32, 0, 1),
    "seed": (np.int64, -(2**63), 2**63 - 1),
    "num_logprobs": (np.int32, NO_LOGPROBS, MAX_LOGPROBS),
}
"""What a request repeats in every batch, with its type and range."""


@dataclass(frozen=True, slots=True)
class SamplerSettings(RequestPart):
    max_tokens: int
    seed: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    num_logprobs: int = NO_LOGPROBS
    stop_token_ids: tuple[int, ...] = ()

    def check(self, request: RequestShape, limits: WorkerInfo) -> None:
        check_value("max_tokens", self.max_tokens, 0, limits.max_model_len - request.prompt_len)
        for name, (_, low, high) in SETTINGS.items():
            check_value(name, getattr(self, name), low, high)


@dataclass(frozen=True, slots=True)
class Sampling(BatchGroup):
    targets: PerRow[I32]
    """The token to score, or SAMPLE, which only a sequence's last row may ask for."""
    slots: PerSequence[I32]
    """The row of the worker's slot table that keeps the sampled token for the next step."""
    temperature: PerSequence[F32]
    top_k: PerSequence[I32]
    """0 keeps every token."""
    top_p: Annotated[PerSequence[F32], Padding(1)]
    min_p: PerSequence[F32]
    seed: PerSequence[I64]
    num_logprobs: Annotated[PerSequence[I32], Padding(NO_LOGPROBS)]
    """How many alternatives to report beside the token's own logprob, or NO_LOGPROBS."""

    def check(self, batch: BatchShape, limits: WorkerInfo) -> None:
        sequences, rows = batch.num_sequences, batch.logit_rows
        check_range("targets", self.targets, batch.num_rows, SAMPLE, limits.vocab_size - 1)
        check_range("slots", self.slots, sequences, 0, limits.max_num_seqs - 1)
        for name, (_, low, high) in SETTINGS.items():
            check_range(name, getattr(self, name), sequences, low, high)
        if np.count_nonzero(np.bincount(self.slots)) < sequences:
            raise ProtocolError("slots names one slot twice")
        if batch.max_query_len > 1:
            sampled = self.targets == SAMPLE
            sampled[(rows.cumsum() - 1)[rows > 0]] = False
            if np.count_nonzero(sampled):
                raise ProtocolError(
                    "targets may ask for a sample (-1) only in a sequence's last row"
                )


@dataclass(frozen=True, slots=True)
class Logprobs:
    """One entry per logit row, from the model's own distribution, before temperature and filters.

    A row's entries beyond what its sequence asked for are zeros.
    """

    chosen: F32
    top_tokens: I32Matrix
    """Most likely first, as many columns as the batch's largest `num_logprobs`."""
    top_logprobs: F32Matrix
    ranks: I32 | None = None
    """Of each chosen token: 1, and 1 more for each token that is likelier."""
