"""Makes a network of diffusers or transformers fast on a CPU, and blind to its batch."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.activations import GELU
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onward_worker.kernels import ops
from onward_worker.kernels.operands import Activation


class _PackedLinear(nn.Module):
    weight = None
    """T5 looks at it, to choose a type."""

    def __init__(self, linear: nn.Linear, bits: int | None, activation: Activation) -> None:
        super().__init__()
        bias = None if linear.bias is None else linear.bias.float()
        self._packed = ops.pack_weight(linear.weight, bias, False, torch.float32, bits, activation)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = ops.linear(x.reshape(-1, x.shape[-1]).contiguous(), self._packed)
        return output.view(*x.shape[:-1], -1)


def pack_linears(module: nn.Module, bits: int | None) -> None:
    """Our kernels take over each linear layer, with the GELU that follows it."""
    if isinstance(module, FluxSingleTransformerBlock):
        fused = _PackedLinear(module.proj_mlp, bits, Activation.GELU_TANH)
        module.add_module("proj_mlp", fused)
        module.add_module("act_mlp", nn.Identity())
    for name, child in module.named_children():
        if isinstance(child, GELU) and child.approximate == "tanh":
            module.add_module(name, _PackedLinear(child.proj, bits, Activation.GELU_TANH))
        elif isinstance(child, nn.Linear):
            module.add_module(name, _PackedLinear(child, bits, Activation.NONE))
        else:
            pack_linears(child, bits)


class ImageByImage(TorchFunctionMode):
    """Runs for one image at a time the operations whose rounding could follow the batch's shape.

    Torch picks a convolution's method by size, and ends each thread's share in scalar code.
    """

    _FUNCTIONS = (functional.conv2d, functional.gelu, functional.silu)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in self._FUNCTIONS:
            return func(*args, **kwargs or {})
        return torch.cat([func(image, *args[1:], **kwargs or {}) for image in args[0].split(1)])
