"""Self-attention on the paged cache."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from onward_protocol.arrays import ceil_div
from onward_protocol.errors import OnwardError
from onward_worker.kernels import ops
from onward_worker.kernels.collectives import RankGroup, Shard
from onward_worker.kernels.operands import AttentionMetadata, HeadNorms
from onward_worker.kernels.ops import beam_ops
from onward_worker.layers.context import Context
from onward_worker.layers.dense import Linear, Product, read_vector
from onward_worker.layers.head_balance import balance_heads, balance_norms
from onward_worker.layers.rope import RopeConfig, Rotation
from onward_worker.weights.checkpoint import Checkpoint


class Mixer(nn.Module):
    """The part of a layer in which tokens meet. `out` is apart, since some rows do not need it."""

    is_recurrent = False
    out: Callable[[Tensor], Tensor]

    def forward(self, x: Tensor, cache: Tensor, context: Context) -> Tensor:
        raise NotImplementedError


class AttentionStyle(NamedTuple):
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeConfig
    qkv_bias: bool
    out_bias: bool
    window: int | None = None
    scale: float | None = None
    head_norm_eps: float | None = None
    """If each query and key head has a norm."""


def divide_heads(heads: int, kv_heads: int, ranks: RankGroup) -> tuple[Shard, Shard]:
    """A rank's query heads and KV heads: whole groups, as evenly as they go.

    With more ranks than KV heads, several ranks keep a copy of one, and divide its queries.
    """
    rank, size, group = ranks.rank, ranks.size, heads // kv_heads
    if size <= kv_heads:
        own = Shard(kv_heads, kv_heads * rank // size, kv_heads * (rank + 1) // size)
        return own.times(group), own
    if size > heads:
        raise OnwardError(f"{size} ranks are more than the {heads} heads that they would divide")
    head = rank * kv_heads // size
    first, end = (ceil_div(size * h, kv_heads) for h in (head, head + 1))
    bounds = (head * group + group * (r - first) // (end - first) for r in (rank, rank + 1))
    return Shard(heads, *bounds), Shard(kv_heads, head, head + 1)


class Attention(Mixer):
    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        style: AttentionStyle,
        rotation: Rotation | None,
        norm_offset: float = 0.0,
    ) -> None:
        super().__init__()
        self.style, self._rotation, self._norms = style, rotation, None
        heads = divide_heads(style.heads, style.kv_heads, checkpoint.ranks.tensor)
        self.queries, self.keys = (part.times(style.head_dim) for part in heads)
        self.qkv = self.load_qkv(checkpoint, name)
        out = {f"{name}.o_proj": style.width}
        self.out = Linear(checkpoint, self.queries, out, "attention", style.out_bias)
        rotated = rotation.table.shape[1] if rotation else 0
        if style.head_norm_eps is not None:
            query, key = (
                read_vector(checkpoint, f"{name}.{part}_norm.weight", style.head_dim) + norm_offset
                for part in "qk"
            )
            self._norms = balance_norms(HeadNorms(query, key, style.head_norm_eps), rotated)
        layers = (self.qkv, self.qkv, self.out)
        balance_heads(checkpoint, *layers, style.head_dim, None if self._norms else rotated)

    def load_qkv(self, checkpoint: Checkpoint, name: str) -> Product:
        parts = {"q": self.queries, "k": self.keys, "v": self.keys}
        sizes = {f"{name}.{kind}_proj": part for kind, part in parts.items()}
        return Linear(checkpoint, self.style.width, sizes, "attention", self.style.qkv_bias)

    def forward(self, x: Tensor, cache: Tensor, context: Context) -> Tensor:
        style, metadata = self.style, context.attention
        angles = context.angles(self._rotation) if self._rotation else None
        is_whole = angles is not None and angles.shape[1] == style.head_dim
        partial = None if is_whole else style.head_dim
        query = ops.rotate_and_cache(self.qkv(x), angles, cache, metadata, partial, self._norms)
        if context.lineage is None:
            return ops.attention(query, cache, metadata, style.window, style.scale)
        prompt = beam_ops.shared_attention(query, cache, metadata, style.scale)
        return beam_ops.beam_attention(query, cache, context.lineage, prompt, style.scale)


class EncoderAttention(nn.Module):
    """Every token sees its whole sequence, so one layer's pages can serve all layers in turn."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        qkv: list[str],
        out: str,
        width: int,
        heads: int,
        rotates: bool = False,
    ) -> None:
        """`qkv` names three projections, or one that holds them all. Each has a bias."""
        super().__init__()
        sizes = dict.fromkeys(qkv, 3 * width // len(qkv))
        self._qkv = Linear(checkpoint, width, sizes, "attention", bias=True)
        self.out = Linear(checkpoint, width, {out: width}, "attention", bias=True)
        self._head_dim = width // heads
        rotated = self._head_dim if rotates else 0
        balance_heads(checkpoint, self._qkv, self._qkv, self.out, self._head_dim, rotated)

    def forward(
        self, x: Tensor, cache: Tensor, metadata: AttentionMetadata, angles: Tensor | None = None
    ) -> Tensor:
        query = ops.rotate_and_cache(self._qkv(x), angles, cache, metadata, self._head_dim)
        return ops.attention(query, cache, metadata, causal=False)
