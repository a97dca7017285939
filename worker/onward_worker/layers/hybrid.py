"""The mixers of hybrid models: linear attention, and full attention behind a gate."""

import torch
from torch import Tensor

from onward_worker.kernels import ops
from onward_worker.kernels.operands import Shard
from onward_worker.kernels.ops import DeltaRule, DeltaShape
from onward_worker.layers.attention import Attention, Mixer, divide_heads
from onward_worker.layers.context import Context
from onward_worker.layers.dense import Linear
from onward_worker.weights.checkpoint import Extent
from onward_worker.weights.params import WeightRegistry


class GatedDeltaNet(Mixer):
    is_recurrent = True

    def __init__(
        self, weights: WeightRegistry, name: str, width: int, shape: DeltaShape, eps: float
    ) -> None:
        super().__init__()
        heads, key_heads = divide_heads(shape.value_heads, shape.key_heads, weights.ranks.tensor)
        keys, values = key_heads.times(shape.key_dim), heads.times(shape.value_dim)
        # Queries, keys and values lie end to end in one tensor.
        thirds = tuple(
            Shard(shape.convolved, third * keys.total + part.start, third * keys.total + part.stop)
            for third, part in enumerate((keys, keys, values))
        )
        parts: dict[str, Extent] = {"qkv": thirds, "b": heads, "a": heads, "z": values}
        inputs = {f"{name}.in_proj_{kind}": own for kind, own in parts.items()}
        self._inputs = Linear(weights, width, inputs, "attention")
        self.out = Linear(weights, values, {f"{name}.out_proj": width}, "attention")
        self.shape = shape._replace(key_heads=key_heads.size, value_heads=heads.size)
        taps = weights.tensor(f"{name}.conv1d.weight", thirds, 1, shape.taps, transform=_by_tap)
        decay_rates = weights.tensor(f"{name}.A_log", heads, transform=Tensor.exp)
        step_bias = weights.tensor(f"{name}.dt_bias", heads)
        gain = weights.tensor(f"{name}.norm.weight", shape.value_dim)

        def set_rule() -> None:
            tensors = (taps.value, decay_rates.value, step_bias.value, gain.value)
            self._rule = DeltaRule(self.shape, *tensors, eps)

        weights.then(set_rule)

    def forward(self, x: Tensor, cache: Tensor, context: Context) -> Tensor:
        rows = (context.state_rows, context.attention)
        return ops.delta_rule(self._inputs(x), cache, self._rule, *rows)


def _by_tap(convolution: Tensor) -> Tensor:
    return torch.stack(convolution[:, 0].unbind(1))


class GatedAttention(Attention):
    def load_qkv(self, weights: WeightRegistry, name: str) -> Linear:
        """In `q_proj`, each head's query is followed by the gate of its output."""
        width, head_dim = self.style.width, self.style.head_dim
        total, start, stop = self.queries.times(2)
        halves = tuple(Shard(total, row, row + head_dim) for row in range(start, stop, head_dim))
        self._gate = Linear(weights, width, {f"{name}.q_proj": halves[1::2]}, "attention")
        parts: dict[str, Extent] = {"q": halves[::2], "k": self.keys, "v": self.keys}
        sizes = {f"{name}.{kind}_proj": part for kind, part in parts.items()}
        return Linear(weights, width, sizes, "attention")

    def forward(self, x: Tensor, cache: Tensor, context: Context) -> Tensor:
        return ops.sigmoid_gate(super().forward(x, cache, context), self._gate(x))
