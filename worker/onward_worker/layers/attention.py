"""Self-attention on the paged cache."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from onward_protocol.arrays import ceil_div
from onward_protocol.errors import OnwardError
from onward_worker.distributed.groups import RankGroup
from onward_worker.kernels import ops
from onward_worker.kernels.operands import AttentionMetadata, Shard
from onward_worker.kernels.ops import AttentionSpec, HeadNorms, KVCacheSpec
from onward_worker.layers.context import Context
from onward_worker.layers.dense import Linear
from onward_worker.layers.head_balance import balance_heads, balance_norms
from onward_worker.layers.rope import RopeConfig, RotaryEmbedding
from onward_worker.weights.params import WeightRegistry

_BIDIRECTIONAL = AttentionSpec(causal=False)


class Mixer(nn.Module):
    """The part of a layer in which tokens meet. `out` is apart, since some rows do not need it."""

    is_recurrent = False
    kv_cache_spec: KVCacheSpec | None = None
    """Without one, a mixer that is not recurrent gets pages of the config's head sizes."""
    out: Callable[[Tensor], Tensor]

    def forward(self, x: Tensor, cache: Tensor, context: Context) -> Tensor:
        raise NotImplementedError


class AttentionStyle(NamedTuple):
    """What a family's config says of one layer: its weights, its RoPE and its spec."""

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

    @property
    def spec(self) -> AttentionSpec:
        return AttentionSpec(self.window, self.scale)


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
        weights: WeightRegistry,
        name: str,
        style: AttentionStyle,
        rope: RotaryEmbedding | None,
        norm_offset: float = 0.0,
    ) -> None:
        super().__init__()
        self.style, self._rope = style, rope
        self._norms: HeadNorms | None = None
        heads = divide_heads(style.heads, style.kv_heads, weights.ranks.tensor)
        self.spec = style.spec
        self.kv_cache_spec = KVCacheSpec(heads[1].size, style.head_dim, weights.dtype)
        self.queries, self.keys = (part.times(style.head_dim) for part in heads)
        self.qkv = self.load_qkv(weights, name)
        out = {f"{name}.o_proj": style.width}
        self.out = o_proj = Linear(weights, self.queries, out, "attention", style.out_bias)
        rotated = rope.table.shape[1] if rope else 0
        if (eps := style.head_norm_eps) is not None:
            query, key = (weights.tensor(f"{name}.{p}_norm.weight", style.head_dim) for p in "qk")

            def set_norms() -> None:
                norms = HeadNorms(query.value + norm_offset, key.value + norm_offset, eps)
                self._norms = balance_norms(norms, rotated)

            weights.then(set_norms)
        layers = (self.qkv, self.qkv, o_proj)
        balance_heads(weights, *layers, style.head_dim, rotated if eps is None else None)

    def load_qkv(self, weights: WeightRegistry, name: str) -> Linear:
        parts = {"q": self.queries, "k": self.keys, "v": self.keys}
        sizes = {f"{name}.{kind}_proj": part for kind, part in parts.items()}
        return Linear(weights, self.style.width, sizes, "attention", self.style.qkv_bias)

    def forward(self, x: Tensor, cache: Tensor, context: Context) -> Tensor:
        style, metadata = self.style, context.attention
        angles = context.angles(self._rope) if self._rope else None
        is_whole = angles is not None and angles.shape[1] == style.head_dim
        partial = None if is_whole else style.head_dim
        query = ops.rotate_and_cache(self.qkv(x), angles, cache, metadata, partial, self._norms)
        if context.lineage is None:
            return ops.attention(query, cache, metadata, self.spec)
        prompt = ops.shared_attention(query, cache, metadata, self.spec)
        return ops.beam_attention(query, cache, context.lineage, prompt, self.spec)


class EncoderAttention(nn.Module):
    """Every token sees its whole sequence, so one layer's pages can serve all layers in turn."""

    def __init__(
        self,
        weights: WeightRegistry,
        qkv: list[str],
        out: str,
        width: int,
        heads: int,
        rotates: bool = False,
    ) -> None:
        """`qkv` names three projections, or one that holds them all. Each has a bias."""
        super().__init__()
        sizes = dict.fromkeys(qkv, 3 * width // len(qkv))
        self._qkv = Linear(weights, width, sizes, "attention", bias=True)
        self.out = Linear(weights, width, {out: width}, "attention", bias=True)
        self._head_dim = width // heads
        rotated = self._head_dim if rotates else 0
        balance_heads(weights, self._qkv, self._qkv, self.out, self._head_dim, rotated)

    def forward(
        self, x: Tensor, cache: Tensor, metadata: AttentionMetadata, angles: Tensor | None = None
    ) -> Tensor:
        query = ops.rotate_and_cache(self._qkv(x), angles, cache, metadata, self._head_dim)
        return ops.attention(query, cache, metadata, _BIDIRECTIONAL)
