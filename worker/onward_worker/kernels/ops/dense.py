"""Operations on each token alone: embeddings, norms, linear layers and activations."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from onward_protocol.errors import OnwardError
from onward_worker.kernels.dispatch import Operation
from onward_worker.kernels.operands import Activation, Weight
from onward_worker.kernels.quantized import QuantizedMatrix

_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: functools.partial(functional.gelu, approximate="tanh"),
    Activation.RELU: functional.relu,
}


@Operation
def embed(table: Weight, token_ids: Tensor, scale: float = 1.0) -> Tensor:
    return table.matrix[token_ids].float() * scale


@Operation
def add_rms_norm(
    update: Tensor | None,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    dtype: torch.dtype,
    scale: float = 1.0,
) -> Tensor:
    """Add `update * scale` to `residual` in place, and return the normalised sum."""
    if update is not None:
        residual.add_(update, alpha=scale)
    return functional.rms_norm(residual.float(), weight.shape, weight, eps).to(dtype)


@Operation
def add_layer_norm(
    update: Tensor | None,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    dtype: torch.dtype,
    replaces: bool = False,
) -> Tensor:
    """Like `add_rms_norm`. If it `replaces`, `residual` becomes the result instead of the sum."""
    if update is not None:
        residual += update
    normed = functional.layer_norm(residual, weight.shape, weight, bias, eps)
    if replaces:
        residual.copy_(normed)
    return normed.to(dtype)


@Operation.without_needing("input_sizes")
def pack_weight(
    matrix: Tensor,
    bias: Tensor | None,
    gated: bool,
    dtype: torch.dtype,
    bits: int | None = None,
    activation: Activation = Activation.NONE,
    input_sizes: Tensor | None = None,
) -> Weight:
    """`bits` asks for integer weights of that width. A gate's activation is SiLU by default.

    `input_sizes` say how large each input usually is, so that integers can be rounded to suit.
    """
    if bits is not None:
        raise OnwardError("this device cannot run --quantization: leave it out")
    offsets = None if bias is None else bias.to(dtype)
    return Weight(matrix.to(dtype), offsets, gated, activation=activation)


@Operation
def pack_fp8(
    matrix: Tensor,
    bias: Tensor | None,
    gated: bool,
    dtype: torch.dtype,
    activation: Activation = Activation.NONE,
) -> Weight:
    """Like `pack_weight`, rounded to FP8."""
    raise OnwardError("this device cannot run --quantization fp8")


@Operation
def pack_quantized(
    matrix: QuantizedMatrix,
    bias: Tensor | None,
    gated: bool,
    dtype: torch.dtype,
    activation: Activation = Activation.NONE,
) -> Weight | None:
    """Like `pack_weight`, with every value kept. None if the kernels cannot run this format."""
    return None


@Operation
def linear(x: Tensor, weight: Weight) -> Tensor:
    return activate(functional.linear(x, weight.matrix, weight.bias), weight)


def activate(x: Tensor, weight: Weight) -> Tensor:
    if function := _FUNCTIONS.get(weight.activation):
        gate, *value = x.chunk(1 + weight.gated, dim=-1)
        active = function(gate)
        return active * value[0] if value else active
    if weight.gated:
        return swiglu(x)
    return functional.silu(x) if weight.activation else x


@Operation
def swiglu(x: Tensor, y: Tensor | None = None) -> Tensor:
    if y is None:
        x, y = x.chunk(2, dim=-1)
    return functional.silu(x) * y


@Operation
def sigmoid_gate(x: Tensor, opening: Tensor) -> Tensor:
    return x * opening.sigmoid()
