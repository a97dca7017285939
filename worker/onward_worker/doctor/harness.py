"""What a check takes and gives: random operands, and then rows to compare and work to time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onward_protocol.forward import AttentionInput
from onward_worker.kernels import layout, ops
from onward_worker.kernels.operands import AttentionMetadata, Packing


class OperandSizes(NamedTuple):
    tokens: int
    sequences: int
    context: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int


_CPU_SIZES = OperandSizes(512, 32, 512, 2048, 4096, 16, 4, 64, 49152)
_ACCELERATOR_SIZES = OperandSizes(4096, 64, 512, 4096, 14336, 32, 8, 128, 128256)


class RandomOperands:
    """Values are rounded to bfloat16, so that a float32 reference starts from the same ones."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.sizes = _CPU_SIZES if device.type == "cpu" else _ACCELERATOR_SIZES

    def floats(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, device=self.device).bfloat16().to(dtype)

    def activations(self, *shape: int) -> Tensor:
        """In the type that this platform's kernels hand to each other."""
        ones = torch.ones(1, self.sizes.width, device=self.device)
        return self.floats(
            *shape, dtype=ops.add_rms_norm(None, ones, ones[0], 1.0, self.dtype).dtype
        )

    def ints(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, dtype=torch.int32, device=self.device)

    def tensor(self, values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def packing(self) -> Packing:
        """Long chunks, decoding sequences, a chunk with drafts and a stopped sequence."""
        lens = np.array([self.sizes.tokens - 40, 1, 0, 5, 1, 33], np.int32)
        rows = np.array([1, 1, 1, 5, 1, 0], np.int32)
        arrays = layout.packing(lens, rows) | {"slots": np.arange(len(lens))[::-1].copy()}
        return Packing(**{name: self.tensor(values) for name, values in arrays.items()})

    def metadata(self, new: list[int], cached: list[int], tables: Any) -> AttentionMetadata:
        host = AttentionInput(np.array(new, np.int32), np.array(cached, np.int32), tables)
        return layout.attention_metadata(host, self.device)


class Work(NamedTuple):
    run: Callable[[], object]
    bytes: int
    """Read and written, at the least."""
    operations: int = 0
    """A multiplication and an addition are two."""


Outcome = tuple[Tensor, Work]
"""The rows to compare, and what to time."""


class Check(NamedTuple):
    name: str
    operations: tuple[str, ...]
    run: Callable[[RandomOperands], Outcome]
    tolerance: float | None = None
    """None is the dtype's own."""


def once(run: Callable[[], Tensor], copies: float = 1) -> Outcome:
    """For work that moves this many times the bytes of its result."""
    result = run()
    return result, Work(run, int(copies * result.nbytes))
