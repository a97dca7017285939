"""Layers that treat each token alone."""

from collections.abc import Mapping
from typing import Literal

from torch import Tensor, nn

from onward_worker.distributed.groups import RankGroup
from onward_worker.kernels import ops
from onward_worker.kernels.operands import Activation, Shard
from onward_worker.weights.checkpoint import Extent, TensorSlice
from onward_worker.weights.formats import Role
from onward_worker.weights.params import MatrixParam, WeightRegistry

ActivationName = Literal["silu", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu"]
ACTIVATIONS: dict[ActivationName | None, Activation] = {
    None: Activation.NONE,
    "silu": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
}


class Embedding(nn.Module):
    def __init__(
        self, weights: WeightRegistry, name: str, vocab_size: int, width: int, scale: float = 1.0
    ) -> None:
        super().__init__()
        self._ranks, self._width, self._scale = weights.ranks.tensor, width, scale
        own = TensorSlice.of(f"{name}.weight", vocab_size, self._ranks.part(width))
        self.table = weights.add(MatrixParam((own,), "embedding"))

    def forward(self, token_ids: Tensor) -> Tensor:
        own = ops.embed(self.table.value, token_ids, self._scale)
        return self._ranks.gather_columns(own, self._width)


class Linear(nn.Module):
    """One matmul for all the projections in `outputs`, which maps their names to their sizes.

    If each tensor rank has a shard of the inputs, their results are added up.
    """

    def __init__(
        self,
        weights: WeightRegistry,
        inputs: int | Shard,
        outputs: Mapping[str, Extent],
        role: Role,
        bias: bool = False,
        activation: ActivationName | None = None,
    ) -> None:
        super().__init__()

        def slices(suffix: str, *columns: Shard) -> tuple[TensorSlice, ...]:
            named = outputs.items()
            return tuple(TensorSlice.of(f"{name}.{suffix}", rows, *columns) for name, rows in named)

        columns = Shard.of(inputs)
        matrix = MatrixParam(
            slices("weight", columns),
            role,
            bias=slices("bias") if bias and columns.start == 0 else (),
            gated=role == "gated",
            activation=ACTIVATIONS[activation],
        )
        self.weight = weights.add(matrix)
        self._ranks = weights.ranks.tensor if columns.size < columns.total else RankGroup()

    def forward(self, x: Tensor) -> Tensor:
        return self._ranks.all_reduce(ops.linear(x, self.weight.value))


class LMHead(Linear):
    """Each tensor rank scores a shard of the vocabulary, and all get the whole rows."""

    def __init__(
        self, weights: WeightRegistry, name: str, vocab_size: int, norm: "Norm", scale: float = 1.0
    ) -> None:
        """`norm` is the one before it, into whose gains the logits' `scale` is folded."""
        ranks = weights.ranks.tensor
        super().__init__(weights, norm.width, {name: ranks.part(vocab_size)}, "vocabulary")
        self._ranks, self._vocab_size = ranks, vocab_size
        self.weight.input_sizes = norm.output_sizes
        weights.then(lambda: norm.scale(scale))

    def forward(self, x: Tensor) -> Tensor:
        return self._ranks.gather_columns(ops.linear(x, self.weight.value), self._vocab_size)


class GatedMLP(nn.Module):
    def __init__(
        self,
        weights: WeightRegistry,
        name: str,
        width: int,
        inner: int,
        activation: ActivationName,
        bias: bool = False,
    ) -> None:
        super().__init__()
        part = weights.ranks.tensor.part(inner)
        gate_up = {f"{name}.gate_proj": part, f"{name}.up_proj": part}
        self.gate_up = Linear(weights, width, gate_up, "gated", bias, activation)
        self.down = Linear(weights, part, {f"{name}.down_proj": width}, "down", bias)

    def forward(self, x: Tensor) -> Tensor:
        rows: Tensor = self.down(self.gate_up(x))
        return rows

    def unreduced(self, x: Tensor) -> Tensor:
        """This tensor rank's term of the result, for a caller that has an all-reduce of its own."""
        return ops.linear(self.gate_up(x), self.down.weight.value)


class RMSNorm(nn.Module):
    def __init__(
        self,
        weights: WeightRegistry,
        name: str,
        width: int,
        eps: float,
        offset: float = 0.0,
        update_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.width, self._settings = width, (eps, weights.dtype, update_scale)
        self.weight = weights.tensor(f"{name}.weight", width, transform=lambda w: w + offset)

    def forward(self, update: Tensor | None, residual: Tensor) -> Tensor:
        """Adds `update` to `residual` first, in place."""
        return ops.add_rms_norm(update, residual, self.weight.value, *self._settings)

    def scale(self, factor: float) -> None:
        self.weight.value *= factor

    def output_sizes(self) -> Tensor:
        return self.weight.value.abs()


class LayerNorm(nn.Module):
    def __init__(
        self, weights: WeightRegistry, name: str, width: int, eps: float, replaces: bool = False
    ) -> None:
        super().__init__()
        self.width, self._settings = width, (eps, weights.dtype, replaces)
        self.weight = weights.tensor(f"{name}.weight", width)
        self.bias = weights.tensor(f"{name}.bias", width)

    def forward(self, update: Tensor | None, residual: Tensor) -> Tensor:
        """Adds `update` to `residual` first, in place."""
        weight, bias = self.weight.value, self.bias.value
        return ops.add_layer_norm(update, residual, weight, bias, *self._settings)

    def scale(self, factor: float) -> None:
        self.weight.value *= factor
        self.bias.value *= factor

    def output_sizes(self) -> Tensor:
        return self.weight.value.hypot(self.bias.value)


Norm = RMSNorm | LayerNorm
