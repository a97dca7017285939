"""Reduces rows of logits, where they lie, to the few values that were asked for."""

import numpy as np
import torch
from torch import Tensor

from onward_protocol.selection import Selected, Selection
from onward_worker.kernels import ops
from onward_worker.runner.tensors import StepBuffer


def select(logits: Tensor, group: Selection, buffer: StepBuffer) -> Selected:
    shape = (len(logits), int(group.top_k.max(initial=0)))
    top_logits, top_tokens = logits.new_zeros(shape), logits.new_zeros(shape, dtype=torch.int32)
    # Each k apart: which of several equal logits it takes must not depend on the neighbours' k.
    for k in np.unique(group.top_k[group.top_k > 0]).tolist():
        rows = buffer.upload(np.flatnonzero(group.top_k == k))
        values, tokens = (logits if len(rows) == len(logits) else logits[rows]).topk(k)
        top_logits[rows, :k], top_tokens[rows, :k] = values, tokens.int()
    picked = logits.gather(1, buffer.upload(group.picks.astype(np.int64)))
    peaks, likeliest = logits.max(1)
    no_others = torch.zeros_like(likeliest, dtype=torch.int32)
    log_sum_exp = peaks - ops.logprobs(logits, likeliest.int(), no_others).chosen
    parts = (top_tokens, top_logits, picked, log_sum_exp)
    return Selected(*(buffer.fetch(part, len(logits)) for part in parts))
