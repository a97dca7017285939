"""Checks, as a model loads, that packing sequences into one row cannot change its answers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from onward_protocol.errors import OnwardError
from onward_worker.layers.head_balance import HeadFactors, head_factors
from onward_worker.models.fallback.attention import Mask, run

_TOKENS = 8
_TOLERANCE = 0.02
"""Above 16-bit rounding. A token that reads its neighbour or its index changes far more."""


class Heads(NamedTuple):
    """The fields of a config that the cache's shape comes from."""

    attention_calls: int
    num_key_value_heads: int
    head_dim: int


class _Recorder:
    """Attention in which each token sees only itself."""

    def __init__(self, context: int) -> None:
        self._context = context
        self.shapes: list[torch.Size] = []
        self.rows: list[Tensor] = []

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float | None
    ) -> Tensor:
        _check_mask(mask, self._context, query.device)
        self.shapes += [key.shape[1:], value.shape[1:]]
        self.rows += [query.clone(), key.clone(), value.clone()]
        return value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)


def probe(
    model: nn.Module,
    embed: Callable[[Tensor], Tensor],
    vocab_size: int,
    context: int,
    device: torch.device,
) -> tuple[Heads, list[HeadFactors]]:
    """Outside attention, a token's rows must follow from its embedding and its position alone.

    Also measures the channels of each call's heads, since we do not know which weights make them.
    """
    ids = torch.arange(1, _TOKENS + 1, device=device) * vocab_size // (_TOKENS + 1)
    positions = torch.arange(_TOKENS, device=device) * context // _TOKENS
    order = torch.tensor([5, 2, 7, 0, 3, 6, 1, 4], device=device)

    def record(position_ids: Tensor | None, **inputs: Tensor) -> _Recorder:
        recorder = _Recorder(context)
        logits = run(model, position_ids, recorder, **inputs)
        recorder.rows.append(logits)
        return recorder

    plain = record(positions, inputs_embeds=embed(ids)[None])
    if len(shapes := set(plain.shapes)) != 1:
        raise OnwardError(
            "its keys and values differ in shape" if shapes else "it has no attention"
        )
    if not plain.rows[-1].isfinite().all():
        raise OnwardError("its logits are not finite")
    counted = record(order.sort().values, inputs_embeds=embed(ids)[None])
    if not _same(record(None, input_ids=ids[None]).rows, counted.rows):
        raise OnwardError("its positions do not start at 0, or it reads ids and not embeddings")
    shuffled = record(positions[order], inputs_embeds=embed(ids[order])[None])
    if not _same(shuffled.rows, [rows[order] for rows in plain.rows]):
        raise OnwardError("it mixes tokens outside attention, or ignores position_ids")
    sizes = [rows.float().norm(dim=0) for rows in plain.rows[:-1]]
    factors = [head_factors(*sizes[first : first + 3]) for first in range(0, len(sizes), 3)]
    return Heads(len(factors), *shapes.pop()), factors


def _check_mask(mask: Mask, context: int, device: torch.device) -> None:
    keys = torch.arange(context, device=device)
    queries = keys[[0, context // 2, context - 2, context - 1], None]
    expected = (keys <= queries) & (keys > queries - (mask.window or context))
    if (mask.sees(keys[0], keys[0], queries, keys) != expected).any():
        raise OnwardError("its attention mask is neither causal nor a sliding window")


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    pairs = zip(first, second, strict=True)
    return not any((a - b).norm() > _TOLERANCE * (b - b.mean(0)).norm() for a, b in pairs)
