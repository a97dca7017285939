"""What vision towers share: patches in, pre-norm blocks, and pages for one layer at a time."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onward_protocol.arrays import ceil_div
from onward_protocol.errors import OnwardError
from onward_protocol.forward import AttentionInput
from onward_worker.kernels import layout, ops
from onward_worker.kernels.operands import BLOCK_SIZE, AttentionMetadata
from onward_worker.kernels.ops import KVCacheSpec
from onward_worker.layers.attention import EncoderAttention
from onward_worker.layers.dense import Norm
from onward_worker.layers.kv_cache import KVCache
from onward_worker.weights.checkpoint import Shape, TensorSlice
from onward_worker.weights.params import MatrixParam, WeightRegistry


def in_groups(grid: Tensor, side: int) -> Tensor:
    """From [rows, columns, ...] to [squares, side * side, ...], each in reading order."""
    rows, columns, *rest = grid.shape
    squares = grid.reshape(rows // side, side, columns // side, side, *rest).transpose(1, 2)
    return squares.reshape(-1, side * side, *rest)


def warm_up(weights: WeightRegistry, embed: Callable[[Tensor], Tensor], side: int) -> None:
    """Runs a tower once it is loaded. Compiling its kernels later would look like a freeze."""
    shape, device = (side, side, 3), weights.device
    weights.then(lambda: embed(torch.zeros(shape, dtype=torch.uint8, device=device)))


class PatchEmbedding:
    def __init__(
        self,
        weights: WeightRegistry,
        name: str,
        shape: Shape,
        settings: dict[str, Any],
        bias: bool = False,
    ) -> None:
        """A convolution of `shape` [width, 3, side, side], or [width, 3, frames, side, side].

        `settings` are the image processor's.
        """
        self._side = shape[-1]
        kernel = (TensorSlice.of(f"{name}.weight", *shape),)
        offsets = (TensorSlice.of(f"{name}.bias", shape[0]),) if bias else ()
        matrix = MatrixParam(kernel, "embedding", transform=_as_matrix, bias=offsets)
        self._weight = weights.add(matrix)
        factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
        given = settings["image_mean"], settings["image_std"]
        try:
            mean, std = (
                torch.tensor(values, dtype=torch.float32, device=weights.device).expand(3)
                for values in (given if settings.get("do_normalize", True) else (0, 1))
            )
            self._scale, self._shift = factor / std, -mean / std
        except (RuntimeError, TypeError, ValueError) as error:
            raise OnwardError(f"cannot normalise images as the processor says: {error}") from error

    def __call__(self, pixels: Tensor) -> Tensor:
        """[rows, columns, width], in float32. Pixels that fill no whole patch are left out."""
        rows, columns = (length // self._side for length in pixels.shape[:2])
        patches = in_groups(pixels[: rows * self._side, : columns * self._side], self._side)
        x, weight = patches.float().mul_(self._scale).add_(self._shift), self._weight.value
        dtype = weight.matrix.dtype if weight.matrix.is_floating_point() else torch.float32
        return ops.linear(x.flatten(1).to(dtype), weight).float().view(rows, columns, -1)


def _as_matrix(kernel: Tensor) -> Tensor:
    if kernel.ndim == 5:  # A still image is the same in every frame.
        kernel = kernel.float().sum(2)
    return kernel.permute(0, 2, 3, 1).flatten(1)


class VisionBlock(NamedTuple):
    attention_norm: Norm
    attention: EncoderAttention
    mlp_norm: Norm
    mlp: Callable[[Tensor], Tensor]


class VisionEncoder:
    def __init__(
        self,
        weights: WeightRegistry,
        blocks: list[VisionBlock],
        norm: Norm,
        heads: int,
        head_dim: int,
    ) -> None:
        self._blocks, self._norm, self._device = blocks, norm, weights.device
        self._specs = [KVCacheSpec(heads, head_dim, weights.dtype)]
        self._pages = KVCache(self._specs, 1, self._device).layers[0]

    def divide(self, lengths: list[int]) -> AttentionMetadata:
        """Runs of patches, each of which sees only itself. The pages grow to hold them."""
        width = ceil_div(max(lengths), BLOCK_SIZE)
        tables = np.arange(1, 1 + len(lengths) * width, dtype=np.int32).reshape(-1, width)
        if len(self._pages) <= tables.size:
            self._pages = KVCache(self._specs, 1 + tables.size, self._device).layers[0]
        lens = np.array(lengths, np.int32)
        host = AttentionInput(lens, np.zeros_like(lens), tables)
        return layout.attention_metadata(host, self._device)

    def __call__(
        self, residual: Tensor, runs: Iterable[AttentionMetadata], angles: Tensor | None = None
    ) -> Tensor:
        """`runs` has an entry from `divide` for each block."""
        update = None
        for block, metadata in zip(self._blocks, runs, strict=True):
            x = block.attention_norm(update, residual)
            mixed = block.attention.out(block.attention(x, self._pages, metadata, angles))
            update = block.mlp(block.mlp_norm(mixed, residual))
        hidden: Tensor = self._norm(update, residual)
        return hidden
