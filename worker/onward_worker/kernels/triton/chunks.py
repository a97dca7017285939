"""Cuts rows of logits into chunks, so that even one row spreads over the whole GPU.

Results are kept per chunk, so they do not depend on how many programs share a row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from onward_worker.kernels.triton.compiler import inline, program

CHUNK = tl.constexpr(4096)
WARPS = 8

_ENOUGH_PROGRAMS = 1024


class Chunks:
    def __init__(self, logits: Tensor) -> None:
        self._logits = logits
        rows, vocab = logits.shape
        count = triton.cdiv(vocab, CHUNK.value)
        self.padded = triton.next_power_of_2(count)
        self.sizes = {"VOCAB": vocab, "CHUNKS": self.padded}
        # Many rows get few programs each, so that those with nothing to do cost little.
        self.grid = (rows, min(count, triton.cdiv(_ENOUGH_PROGRAMS, max(rows, 1))))

    def results(self, each: int = 1, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._logits.new_empty(len(self._logits), self.padded * each, dtype=dtype)


@inline
def load_chunk(
    logits: tl.tensor, chunk: tl.tensor, VOCAB: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tokens and their logits in this program's row, with -inf past the vocabulary."""
    token = tl.arange(0, CHUNK) + chunk * CHUNK
    values = tl.load(logits + program(0) * VOCAB + token, token < VOCAB, other=float("-inf"))
    return token, values.to(tl.float32)


@inline
def load_results(
    results: tl.tensor, other: tl.constexpr, VOCAB: tl.constexpr, CHUNKS: tl.constexpr
) -> tl.tensor:
    """One value for each chunk of this program's row."""
    chunk = tl.arange(0, CHUNKS)
    return tl.load(results + program(0) * CHUNKS + chunk, chunk * CHUNK < VOCAB, other=other)
