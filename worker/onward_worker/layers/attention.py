"""Self-attention on the paged cache."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from onward_worker.kernels import ops
from onward_worker.kernels.operands import AttentionMetadata, HeadNorms
from onward_worker.layers.checkpoint import Checkpoint
from onward_worker.layers.context import Context
from onward_worker.layers.dense import Linear, read_vector
from onward_worker.layers.rotary import RopeConfig, Rotation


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


class Attention(Mixer):
    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        style: AttentionStyle,
        rotation: Rotation,
        norm_offset: float = 0.0,
    ) -> None:
        super().__init__()
        self.style, self._rotation, self._norms = style, rotation, None
        self.qkv = self.load_qkv(checkpoint, name)
        queries, out = style.heads * style.head_dim, {f"{name}.o_proj": style.width}
        self.out = Linear(checkpoint, queries, out, "attention", style.out_bias)
        if style.head_norm_eps is not None:
            query, key = (
                read_vector(checkpoint, f"{name}.{part}_norm.weight", style.head_dim) + norm_offset
                for part in "qk"
            )
            self._norms = HeadNorms(query, key, style.head_norm_eps)

    def load_qkv(self, checkpoint: Checkpoint, name: str) -> Callable[[Tensor], Tensor]:
        style = self.style
        heads = {"q": style.heads, "k": style.kv_heads, "v": style.kv_heads}
        sizes = {f"{name}.{part}_proj": count * style.head_dim for part, count in heads.items()}
        return Linear(checkpoint, style.width, sizes, "attention", style.qkv_bias)

    def forward(self, x: Tensor, cache: Tensor, context: Context) -> Tensor:
        style, angles, metadata = self.style, context.angles(self._rotation), context.attention
        partial = None if angles.shape[1] == style.head_dim else style.head_dim
        query = ops.rotate_and_cache(self.qkv(x), angles, cache, metadata, partial, self._norms)
        return ops.attention(query, cache, metadata, style.window, style.scale)


class EncoderAttention(nn.Module):
    """Every token sees its whole sequence, so one layer's pages can serve all layers in turn."""

    def __init__(
        self, checkpoint: Checkpoint, qkv: list[str], out: str, width: int, heads: int
    ) -> None:
        """`qkv` names three projections, or one that holds them all. Each has a bias."""
        super().__init__()
        sizes = dict.fromkeys(qkv, 3 * width // len(qkv))
        self._qkv = Linear(checkpoint, width, sizes, "attention", bias=True)
        self.out = Linear(checkpoint, width, {out: width}, "attention", bias=True)
        self._head_dim = width // heads

    def forward(
        self, x: Tensor, cache: Tensor, metadata: AttentionMetadata, angles: Tensor | None = None
    ) -> Tensor:
        query = ops.rotate_and_cache(self._qkv(x), angles, cache, metadata, self._head_dim)
        return ops.attention(query, cache, metadata, causal=False)
