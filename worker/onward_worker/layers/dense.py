"""Layers that treat each token alone."""

from typing import Literal

import torch
from torch import Tensor, nn

from onward_worker.kernels import ops
from onward_worker.kernels.operands import Activation, Weight
from onward_worker.layers.checkpoint import Checkpoint
from onward_worker.layers.formats import Kind

ActivationName = Literal["silu", "gelu", "gelu_new", "gelu_pytorch_tanh"]
ACTIVATIONS: dict[ActivationName | None, Activation] = {
    None: Activation.NONE,
    "silu": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}


def read_vector(checkpoint: Checkpoint, name: str, width: int) -> Tensor:
    return checkpoint.read(name, width).to(torch.float32, copy=True)


def pack(
    checkpoint: Checkpoint,
    matrix: Tensor,
    bias: Tensor | None,
    kind: Kind,
    activation: ActivationName | None = None,
) -> Weight:
    bits, function = getattr(checkpoint.bits, kind), ACTIVATIONS[activation]
    return ops.pack_weight(matrix, bias, kind == "gated", checkpoint.dtype, bits, function)


class Embedding(nn.Module):
    def __init__(
        self, checkpoint: Checkpoint, name: str, vocab_size: int, width: int, scale: float = 1.0
    ) -> None:
        super().__init__()
        self.table = Linear(checkpoint, width, {name: vocab_size}, "embedding").weight
        self._scale = scale

    def forward(self, token_ids: Tensor) -> Tensor:
        return ops.embed(self.table, token_ids, self._scale)


class Product(nn.Module):
    def __init__(self, weight: Weight) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight)


class Linear(Product):
    """One product for all the projections in `outputs`, which maps their names to their sizes."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        inputs: int,
        outputs: dict[str, int],
        kind: Kind,
        bias: bool = False,
        activation: ActivationName | None = None,
    ) -> None:
        def read(suffix: str, *columns: int) -> list[Tensor]:
            return [checkpoint.read(f"{name}.{suffix}", n, *columns) for name, n in outputs.items()]

        bits = getattr(checkpoint.bits, kind)
        if (key := (*outputs, bits)) not in checkpoint.packed:
            # Integer weights are a new copy, so what they are packed from need not last.
            matrix = (checkpoint.join_briefly if bits else torch.cat)(read("weight", inputs))
            offsets = torch.cat(read("bias")) if bias else None
            checkpoint.packed[key] = pack(checkpoint, matrix, offsets, kind, activation)
        super().__init__(checkpoint.packed[key])


class GatedMLP(nn.Sequential):
    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        width: int,
        inner: int,
        activation: ActivationName,
        bias: bool = False,
    ) -> None:
        gate_up = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        super().__init__(
            Linear(checkpoint, width, gate_up, "gated", bias, activation),
            Linear(checkpoint, inner, {f"{name}.down_proj": width}, "down", bias),
        )


class RMSNorm(nn.Module):
    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        width: int,
        eps: float,
        offset: float = 0.0,
        update_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.weight = read_vector(checkpoint, f"{name}.weight", width) + offset
        self._settings = (eps, checkpoint.dtype, update_scale)

    def forward(self, update: Tensor | None, residual: Tensor) -> Tensor:
        """Adds `update` to `residual` first, in place."""
        return ops.add_rms_norm(update, residual, self.weight, *self._settings)


class LayerNorm(nn.Module):
    def __init__(
        self, checkpoint: Checkpoint, name: str, width: int, eps: float, replaces: bool = False
    ) -> None:
        super().__init__()
        self._weight = read_vector(checkpoint, f"{name}.weight", width)
        self._bias = read_vector(checkpoint, f"{name}.bias", width)
        self._settings = (eps, checkpoint.dtype, replaces)

    def forward(self, update: Tensor | None, residual: Tensor) -> Tensor:
        """Adds `update` to `residual` first, in place."""
        return ops.add_layer_norm(update, residual, self._weight, self._bias, *self._settings)
