"""From logits to tokens and their logprobs."""

import torch
from torch import Tensor

from onward_protocol.sampling import MAX_LOGPROBS, NOT_FINITE, SAMPLE
from onward_worker.kernels import noise
from onward_worker.kernels.dispatch import Operation
from onward_worker.kernels.operands import RULED_OUT, RowLogprobs, SamplingRows


@Operation
def mask_logits(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    """In each of these float32 rows, rule out the tokens whose bit in the row's mask is 0."""
    bits = torch.arange(8, dtype=torch.uint8, device=masks.device)
    allowed = (masks.view(torch.uint8)[:, :, None] >> bits & 1).flatten(1)[:, : logits.shape[1]]
    logits.index_add_(0, rows, torch.where(allowed.bool(), 0.0, RULED_OUT))


@Operation
def sample(logits: Tensor, rows: SamplingRows) -> Tensor:
    """Each row's token: its target, a draw after top-k, top-p and min-p, or NOT_FINITE."""
    logits, vocab_size = logits.float(), logits.shape[1]
    gaps = logits.amax(1, keepdim=True) - logits
    weights = torch.exp(-gaps / rows.temperature[:, None].clamp(min=noise.MIN_TEMPERATURE))
    sorted_gaps, order = gaps.sort(1)
    top_k = torch.where(rows.top_k > 0, rows.top_k, vocab_size).clamp(max=vocab_size)
    kept = gaps <= sorted_gaps.gather(1, top_k[:, None].long() - 1)
    mass = (weights * kept).gather(1, order).cumsum(1)
    last = (mass < rows.top_p[:, None] * mass[:, -1:]).sum(1, keepdim=True)
    kept &= (gaps <= sorted_gaps.gather(1, last)) | (rows.top_p[:, None] == 1)
    kept &= weights >= rows.min_p[:, None]
    draws = noise.exponential(rows.seed, rows.row_positions, vocab_size)
    drawn = (weights * kept / draws).argmax(1)
    tokens = torch.where(rows.temperature > 0, drawn, logits.argmax(1))
    tokens = torch.where(rows.targets == SAMPLE, tokens, rows.targets)
    return torch.where(logits.isfinite().all(1), tokens, NOT_FINITE).int()


@Operation
def logprobs(logits: Tensor, tokens: Tensor, num_logprobs: Tensor) -> RowLogprobs:
    """Each token's logprob, alternatives and rank. What a row did not ask for is zeros."""
    scores = logits.float().log_softmax(1)
    places = tokens.clamp(min=0)[:, None].long()
    chosen, ranks = scores.gather(1, places)[:, 0], 1 + (logits > logits.gather(1, places)).sum(1)
    top_logprobs, top_tokens = scores.topk(MAX_LOGPROBS)
    unwanted = torch.arange(MAX_LOGPROBS, device=logits.device) >= num_logprobs[:, None]
    return RowLogprobs(
        chosen.masked_fill(num_logprobs < 0, 0),
        top_tokens.masked_fill(unwanted, 0).int(),
        top_logprobs.masked_fill(unwanted, 0),
        ranks.masked_fill(num_logprobs < 0, 0).int(),
    )
