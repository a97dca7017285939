"""Derives what each row and token of a step needs from its `ForwardInput`, on the host."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward_protocol.forward import ForwardInput
from onward_protocol.sampling import DEFERRED, SETTINGS, SamplerSettings, Sampling
from onward_worker.kernels.layout import Arrays

IDLE = SamplerSettings(max_tokens=0, seed=0)
"""The settings of a sequence that asks for nothing."""


def later_rows(packed: Arrays) -> NDArray[Any]:
    """How many logit rows of the same sequence follow each one."""
    sequence = packed["batch_id_per_row"]
    counts: NDArray[Any] = (
        packed["cu_seqlens_q_output"][1:][sequence] - 1 - np.arange(len(sequence))
    )
    return counts


def settings(group: Sampling, sequences: NDArray[Any]) -> Arrays:
    return {name: getattr(group, name)[sequences] for name in SETTINGS}


def sampling_rows(batch: ForwardInput, packed: Arrays, lookahead: int = 0) -> Arrays:
    sequence = packed["batch_id_per_row"]
    group = batch.sampling or idle_sampling(batch.meta.num_sequences, len(sequence))
    # The position of the token that a row predicts.
    positions = (batch.attention.cached_lens + batch.attention.query_lens)[sequence]
    if batch.meta.max_query_len > 1:
        positions -= later_rows(packed)
    # Rules change the logits after the step, so it leaves every row to be sampled then.
    targets = group.targets if batch.guidance is None else np.full_like(group.targets, DEFERRED)
    return {**settings(group, sequence), "targets": targets, "row_positions": positions + lookahead}


def idle_sampling(sequences: int, rows: int) -> Sampling:
    """Scores token 0 and asks for nothing, so that a logits-only batch runs the same step."""
    idle = {
        name: np.full(sequences, getattr(IDLE, name), kind) for name, (kind, *_) in SETTINGS.items()
    }
    return Sampling(
        targets=np.zeros(rows, np.int32), slots=np.arange(sequences, dtype=np.int32), **idle
    )


def token_rows(batch: ForwardInput, packed: Arrays) -> Arrays:
    """Each token's rotary offsets and type."""
    tokens, offsets = len(batch.token_ids), batch.position_offsets
    zeros = np.zeros(3 * tokens, np.int32)
    types = zeros[:tokens]
    if batch.embedding is not None and (starts := batch.embedding.second_texts) is not None:
        start = starts[packed["batch_id_per_token"]]
        types = ((start > 0) & (start <= batch.positions)).astype(np.int32)
    return {"position_offsets": zeros if offsets is None else offsets.ravel(), "token_types": types}
