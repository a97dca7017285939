"""Layers that treat each token alone."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor, nn

from onward_worker.distributed.groups import RankGroup
from onward_worker.kernels import ops
from onward_worker.kernels.operands import Activation, Shard, Weight
from onward_worker.weights.checkpoint import Checkpoint
from onward_worker.weights.formats import Kind

ActivationName = Literal["silu", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu"]
ACTIVATIONS: dict[ActivationName | None, Activation] = {
    None: Activation.NONE,
    "silu": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
}


def read_vector(checkpoint: Checkpoint, name: str, width: int | Shard) -> Tensor:
    return checkpoint.read(name, width).to(torch.float32, copy=True)


def pack(
    checkpoint: Checkpoint,
    matrix: Tensor,
    bias: Tensor | None,
    kind: Kind,
    activation: ActivationName | None = None,
    input_sizes: Tensor | None = None,
) -> Weight:
    if kind == "embedding":  # Its columns all go into one residual stream.
        input_sizes = torch.ones(matrix.shape[-1])
    bits, function = getattr(checkpoint.bits, kind), ACTIVATIONS[activation]
    gated = kind == "gated"
    return ops.pack_weight(matrix, bias, gated, checkpoint.dtype, bits, function, input_sizes)


class Embedding(nn.Module):
    def __init__(
        self, checkpoint: Checkpoint, name: str, vocab_size: int, width: int, scale: float = 1.0
    ) -> None:
        super().__init__()
        self._ranks, self._width, self._scale = checkpoint.ranks.tensor, width, scale
        columns = self._ranks.part(width)
        self.table = Linear(checkpoint, columns, {name: vocab_size}, "embedding").weight

    def forward(self, token_ids: Tensor) -> Tensor:
        own = ops.embed(self.table, token_ids, self._scale)
        return self._ranks.gather_columns(own, self._width)


class Product(nn.Module):
    def __init__(self, weight: Weight) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight)


class Linear(Product):
    """One product for all the projections in `outputs`, which maps their names to their sizes.

    If each tensor rank has a part of the inputs, their products are added up.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        inputs: int | Shard,
        outputs: Mapping[str, int | Shard],
        kind: Kind,
        bias: bool = False,
        activation: ActivationName | None = None,
        input_sizes: Tensor | None = None,
    ) -> None:
        def read(suffix: str, *columns: Shard) -> list[Tensor]:
            return [checkpoint.read(f"{name}.{suffix}", n, *columns) for name, n in outputs.items()]

        bits, columns = getattr(checkpoint.bits, kind), Shard.of(inputs)
        if (key := (*outputs, *map(Shard.of, outputs.values()), bits)) not in checkpoint.packed:
            # Integer weights are a new copy, so what they are packed from need not last.
            matrix = (checkpoint.join_briefly if bits else torch.cat)(read("weight", columns))
            offsets = torch.cat(read("bias")) if bias and columns.start == 0 else None
            checkpoint.packed[key] = pack(
                checkpoint, matrix, offsets, kind, activation, input_sizes
            )
        super().__init__(checkpoint.packed[key])
        self._ranks = checkpoint.ranks.tensor if columns.size < columns.total else RankGroup()

    def forward(self, x: Tensor) -> Tensor:
        return self._ranks.all_reduce(ops.linear(x, self.weight))


class LMHead(Linear):
    """Each tensor rank scores a part of the vocabulary, and all get the whole rows."""

    def __init__(self, checkpoint: Checkpoint, name: str, vocab_size: int, norm: "Norm") -> None:
        ranks, sizes = checkpoint.ranks.tensor, norm.output_sizes()
        outputs = {name: ranks.part(vocab_size)}
        super().__init__(checkpoint, len(sizes), outputs, "vocabulary", input_sizes=sizes)
        self._ranks, self._vocab_size = ranks, vocab_size

    def forward(self, x: Tensor) -> Tensor:
        return self._ranks.gather_columns(ops.linear(x, self.weight), self._vocab_size)


class GatedMLP(nn.Sequential):
    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        width: int,
        inner: int,
        activation: ActivationName,
        bias: bool = False,
        input_sizes: Tensor | None = None,
    ) -> None:
        part = checkpoint.ranks.tensor.part(inner)
        gate_up = {f"{name}.gate_proj": part, f"{name}.up_proj": part}
        super().__init__(
            Linear(checkpoint, width, gate_up, "gated", bias, activation, input_sizes),
            Linear(checkpoint, part, {f"{name}.down_proj": width}, "down", bias),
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

    def scale(self, factor: float) -> None:
        self.weight *= factor

    def output_sizes(self) -> Tensor:
        return self.weight.abs()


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

    def scale(self, factor: float) -> None:
        self._weight *= factor
        self._bias *= factor

    def output_sizes(self) -> Tensor:
        return self._weight.hypot(self._bias)


Norm = RMSNorm | LayerNorm
