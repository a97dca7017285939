"""Layers that treat each token alone."""

import torch
from torch import Tensor, nn

from onward_worker.kernels import ops
from onward_worker.layers.checkpoint import Checkpoint


class Embedding(nn.Module):
    def __init__(self, checkpoint: Checkpoint, name: str, vocab_size: int, width: int) -> None:
        super().__init__()
        table = checkpoint.read(f"{name}.weight", vocab_size, width)
        # Lookups stay exact, in one of the two types that every platform reads.
        dtype = torch.bfloat16 if table.dtype == torch.bfloat16 else torch.float32
        self.table = table.to(dtype, copy=True)

    def forward(self, token_ids: Tensor) -> Tensor:
        return ops.embed(self.table, token_ids)


class Linear(nn.Module):
    """One product for all the projections in `outputs`, which maps their names to their sizes."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        inputs: int,
        outputs: dict[str, int],
        *,
        bias: bool = False,
        gated: bool = False,
    ) -> None:
        super().__init__()

        def join(kind: str, *columns: int) -> Tensor:
            return torch.cat(
                [checkpoint.read(f"{n}.{kind}", s, *columns) for n, s in outputs.items()]
            )

        biases = join("bias") if bias else None
        self.weight = ops.pack_weight(join("weight", inputs), biases, gated, checkpoint.dtype)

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
