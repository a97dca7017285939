"""How kernels are declared, so that each has few compiled variants.

A model's sizes are `tl.constexpr`. A batch's sizes are `int`, and no value of theirs compiles
anew. A launch with an empty grid runs nothing but still compiles, so empty batches need no guard.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl


def kernel(function: Callable[..., None]) -> Any:
    sizes = [name for name, kind in function.__annotations__.items() if kind is int]
    return triton.jit(function, do_not_specialize=sizes)


def inline(function: Callable[..., Any]) -> Any:
    return triton.jit(function)


def pipeline_stages(wanted: int) -> int:
    """Each stage holds tiles in shared memory, of which AMD's processors have only 64 KB."""
    return min(wanted, 2) if torch.version.hip else wanted


def all_registers() -> dict[str, int]:
    """Launch options. NVIDIA's assembler would otherwise spill some, to fit more blocks."""
    return {} if torch.version.hip else {"maxnreg": 255}


@inline
def program(axis: tl.constexpr) -> tl.tensor:
    """This program's index, in 64 bits, and so every offset that is derived from it."""
    return tl.program_id(axis).to(tl.int64)
