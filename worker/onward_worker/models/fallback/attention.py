"""Our side of transformers' attention and mask interfaces. A step is one long packed row."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

from onward_protocol.errors import OnwardError
from onward_worker.kernels import ops
from onward_worker.kernels.ops import AttentionSpec
from onward_worker.layers.context import Context
from onward_worker.layers.head_balance import HeadFactors
from onward_worker.models.fallback.replays import Replayer

IMPLEMENTATION = "onward"

_WITHOUT_EFFECT = frozenset({"position_ids", "cache_position", "sliding_window", "is_causal"})
"""Arguments for other implementations. The mask says which keys a query sees."""
_MEANINGS = {"s_aux": "attention sinks", "softcap": "soft-capped attention scores"}
_UNEVEN = frozenset(
    {torch.sigmoid, Tensor.sigmoid, functional.silu, functional.gelu, functional.softplus}
)
"""They take a thread's last few elements one by one, with other rounding than in vectors."""


@dataclass(frozen=True)
class Mask:
    """Stands in for the mask, which is the only place where some models apply their window."""

    window: int | None
    sees: Callable[..., Tensor]
    """Of the indices of a batch, a head, a query and a key."""


Attend = Callable[[Tensor, Tensor, Tensor, Mask, float | None], Tensor]
"""From [tokens, heads, head_dim] queries, keys and values to the same shape as the queries'."""

_attend: ContextVar[Attend] = ContextVar("attend")
"""Some models pass no arguments on to their attention."""


class EvenRounding(TorchFunctionMode):
    """Keeps torch's elementwise CPU functions from depending on what shares a batch.

    In float64 the difference is far too small to show in a float32.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _UNEVEN and args[0].is_cpu:
            return func(args[0].double(), *args[1:], **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})


@torch.no_grad()
def run(module: Any, positions: Tensor | None, attend: Attend, **inputs: Tensor) -> Tensor:
    """The rows of the module's first output."""
    if positions is not None:
        # With a mask, transformers does not look for the ends of packed sequences.
        row = positions[None]
        inputs |= {"position_ids": row, "attention_mask": torch.ones_like(row)}
    earlier = _attend.set(attend)
    try:
        with EvenRounding():
            rows: Tensor = module(**inputs, use_cache=False, return_dict=True)[0][0]
    finally:
        _attend.reset(earlier)
    return rows.contiguous()


def on_pages(
    context: Context, factors: list[HeadFactors], layers: dict[object, Replayer]
) -> Attend:
    """Each call takes the next layer of the cache. `layers` lasts from step to step."""
    caches, metadata = zip(context.caches, factors, strict=True), context.attention
    buffer = metadata.positions.data_ptr()  # A recording reads its metadata from there again.

    def attend(
        query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float | None
    ) -> Tensor:
        cache, balance = next(caches)

        def mix(rows: Tensor) -> Tensor:
            own = ops.rotate_and_cache(rows, None, cache, metadata, query.shape[2])
            return ops.attention(own, cache, metadata, AttentionSpec(mask.window, scale))

        with torch._C.DisableTorchFunction():  # `EvenRounding` would look at every call.
            if (layer := (cache.data_ptr(), buffer, mask.window, scale)) not in layers:
                layers[layer] = Replayer(cache)
            qkv = torch.cat([query, key, value], dim=1).flatten(1).mul_(balance.qkv)
            return (layers[layer].run(mix, qkv) * balance.output).view(query.shape)

    return attend


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Mask:
    return Mask(local_size, mask_function)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name, setting in options.items():
        if name not in _WITHOUT_EFFECT and (isinstance(setting, Tensor) or setting):
            raise OnwardError(f"it has {_MEANINGS.get(name, f'{name} in its attention')}")
    if not isinstance(attention_mask, Mask):
        raise OnwardError("it makes an attention mask of its own")
    width = value.shape[-1]
    if width < key.shape[-1]:  # As in latent attention.
        value = functional.pad(value, (0, key.shape[-1] - width))
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    output = _attend.get()(query, key, value, attention_mask, scaling)
    return output[None, ..., :width].contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
