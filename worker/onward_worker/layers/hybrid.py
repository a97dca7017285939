"""The mixers of hybrid models: linear attention, and full attention behind a gate."""

import torch
from torch import Tensor

from onward_worker.kernels import ops
from onward_worker.kernels.operands import Shard
from onward_worker.kernels.ops import DeltaRule, DeltaShape
from onward_worker.layers.attention import Attention, Mixer, divide_heads
from onward_worker.layers.context import Context
from onward_worker.layers.dense import Linear, Product, pack, read_vector
from onward_worker.weights.checkpoint import Checkpoint


class GatedDeltaNet(Mixer):
    is_recurrent = True

    def __init__(
        self, checkpoint: Checkpoint, name: str, width: int, shape: DeltaShape, eps: float
    ) -> None:
        super().__init__()
        heads, key_heads = divide_heads(shape.value_heads, shape.key_heads, checkpoint.ranks.tensor)
        keys, values = key_heads.times(shape.key_dim), heads.times(shape.value_dim)
        # Queries, keys and values lie end to end in one tensor.
        thirds = [
            Shard(shape.convolved, third * keys.total + part.start, third * keys.total + part.stop)
            for third, part in enumerate((keys, keys, values))
        ]
        parts = [*(("qkv", third) for third in thirds), ("b", heads), ("a", heads), ("z", values)]
        rows = [checkpoint.read(f"{name}.in_proj_{p}.weight", own, width) for p, own in parts]
        self._inputs = Product(pack(checkpoint, torch.cat(rows), None, "attention"))
        self.out = Linear(checkpoint, values, {f"{name}.out_proj": width}, "attention")
        taps = [checkpoint.read(f"{name}.conv1d.weight", own, 1, shape.taps) for own in thirds]
        self.shape = shape._replace(key_heads=key_heads.size, value_heads=heads.size)
        self._rule = DeltaRule(
            self.shape,
            convolution=torch.stack(torch.cat(taps)[:, 0].float().unbind(1)),
            decay_rates=read_vector(checkpoint, f"{name}.A_log", heads).exp(),
            step_bias=read_vector(checkpoint, f"{name}.dt_bias", heads),
            gain=read_vector(checkpoint, f"{name}.norm.weight", shape.value_dim),
            eps=eps,
        )

    def forward(self, x: Tensor, cache: Tensor, context: Context) -> Tensor:
        rows = (context.state_rows, context.attention)
        return ops.delta_rule(self._inputs(x), cache, self._rule, *rows)


class GatedAttention(Attention):
    def load_qkv(self, checkpoint: Checkpoint, name: str) -> Product:
        """In `q_proj`, each head's query is followed by the gate of its output."""
        width, head_dim = self.style.width, self.style.head_dim
        paired = checkpoint.read(f"{name}.q_proj.weight", self.queries.times(2), width)
        query, gate = paired.view(-1, 2, head_dim, width).transpose(0, 1).flatten(1, 2)
        rest = [checkpoint.read(f"{name}.{p}_proj.weight", self.keys, width) for p in "kv"]
        self._gate = Product(pack(checkpoint, gate.clone(), None, "attention"))
        return Product(pack(checkpoint, torch.cat([query, *rest]), None, "attention"))

    def forward(self, x: Tensor, cache: Tensor, context: Context) -> Tensor:
        return ops.sigmoid_gate(super().forward(x, cache, context), self._gate(x))
