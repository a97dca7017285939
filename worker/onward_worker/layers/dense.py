"""Layers that treat each token alone."""

import torch
from torch import Tensor, nn

from onward_worker.kernels import ops
from onward_worker.layers.checkpoint import Checkpoint
from onward_worker.layers.formats import Kind


class Embedding(nn.Module):
    def __init__(self, checkpoint: Checkpoint, name: str, vocab_size: int, width: int) -> None:
        super().__init__()
        self.table = Linear(checkpoint, width, {name: vocab_size}, "embedding").weight

    def forward(self, token_ids: Tensor) -> Tensor:
        return ops.embed(self.table, token_ids)


class Linear(nn.Module):
    """One product for all the projections in `outputs`, which maps their names to their sizes."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        inputs: int,
        outputs: dict[str, int],
        kind: Kind,
        bias: bool = False,
    ) -> None:
        super().__init__()

        def read(suffix: str, *columns: int) -> list[Tensor]:
            return [checkpoint.read(f"{name}.{suffix}", n, *columns) for name, n in outputs.items()]

        bits = getattr(checkpoint.bits, kind)
        if (key := (*outputs, bits)) not in checkpoint.packed:
            # Integer weights are a new copy, so what they are packed from need not last.
            matrix = (checkpoint.join_briefly if bits else torch.cat)(read("weight", inputs))
            offsets = torch.cat(read("bias")) if bias else None
            weight = ops.pack_weight(matrix, offsets, kind == "gated", checkpoint.dtype, bits)
            checkpoint.packed[key] = weight
        self.weight = checkpoint.packed[key]

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight)


class RMSNorm(nn.Module):
    def __init__(self, checkpoint: Checkpoint, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.weight = checkpoint.read(f"{name}.weight", width).to(torch.float32, copy=True)
        self.eps, self.dtype = eps, checkpoint.dtype

    def forward(self, update: Tensor | None, residual: Tensor) -> Tensor:
        """Adds `update` to `residual` first, in place."""
        return ops.add_rms_norm(update, residual, self.weight, self.eps, self.dtype)
