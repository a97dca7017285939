"""Kernels whose signatures are not onward's."""

import torch


def rebuild_padding(
    hidden, slots, cu_seqlens_q, batch_id_per_token, cu_seqlens_q_output, batch_id_per_row
):
    """Scatters the tokens to their rows, where the portable version gathers."""
    assert len(slots) == len(cu_seqlens_q) - 1
    rows, following = len(batch_id_per_row), batch_id_per_token + 1
    row = cu_seqlens_q_output[following] - cu_seqlens_q[following] + torch.arange(len(hidden))
    output = hidden.new_zeros(rows + 1, hidden.shape[1])
    output[torch.where(row < cu_seqlens_q_output[batch_id_per_token], rows, row)] = hidden
    return output[:rows]


def swiglu(x):
    half = x.shape[-1] // 2
    return torch.nn.functional.silu(x[..., :half]) * x[..., half:]


def embed(table, vendor_handle):
    raise AssertionError("no adapter can supply vendor_handle")
