"""Keeps torch's elementwise CPU functions from depending on what shares a batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_UNEVEN = frozenset(
    {torch.sigmoid, Tensor.sigmoid, functional.silu, functional.gelu, functional.softplus}
)
"""They take a thread's last few elements one by one, with other rounding than in vectors."""


class EvenRounding(TorchFunctionMode):
    """In float64 the difference is far too small to show in a float32."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _UNEVEN and args[0].is_cpu:
            return func(args[0].double(), *args[1:], **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})
