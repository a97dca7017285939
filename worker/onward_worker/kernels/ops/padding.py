"""Moves rows between the padded slot table, a step's packed tokens and its logit rows."""

import torch
from torch import Tensor

from onward_worker.kernels.dispatch import Operation
from onward_worker.kernels.operands import Packing


@Operation
def store_tokens(input_ids: Tensor, cells: Tensor, tokens: Tensor) -> None:
    """Write tokens to these flat indices of the slot table. Negative ones become 0."""
    input_ids.view(-1)[cells] = tokens.clamp(min=0)


@Operation
def remove_padding(input_ids: Tensor, packing: Packing) -> Tensor:
    """Join the leading tokens of each sequence's row of the slot table."""
    sequence = packing.batch_id_per_token
    column = torch.arange(len(sequence), device=sequence.device) - packing.cu_seqlens_q[sequence]
    return input_ids[packing.slots[sequence], column]


@Operation
def rebuild_padding(hidden: Tensor, packing: Packing) -> Tensor:
    """Gather each sequence's last rows, those that need logits. A stopped one's are zeros."""
    sequence = packing.batch_id_per_row
    if len(hidden) == 0:
        return hidden.new_zeros(len(sequence), hidden.shape[1])
    rows = torch.arange(len(sequence), device=sequence.device)
    source = packing.cu_seqlens_q[sequence + 1] - packing.cu_seqlens_q_output[sequence + 1] + rows
    stopped = source < packing.cu_seqlens_q[sequence]
    return hidden[source.clamp(min=0)].masked_fill(stopped[:, None], 0)


@Operation
def place_rows(residual: Tensor, indices: Tensor, rows: Tensor) -> None:
    """Overwrite these rows of `residual` with the leading ones of `rows`."""
    residual[indices] = rows[: len(indices)]
