"""Kernels that doctor must find out."""


def rebuild_padding(hidden, cu_seqlens_q, batch_id_per_row):
    """Repeats each sequence's first row."""
    return hidden[cu_seqlens_q[batch_id_per_row].clamp(max=len(hidden) - 1)]


def embed(table, token_ids):
    raise RuntimeError("illegal instruction")
