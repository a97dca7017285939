"""What a check of an operation is."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from onward_worker.doctor.inputs import Inputs
from onward_worker.doctor.peaks import Work

Outcome = tuple[Tensor, Work]
"""The rows to compare, and what to time."""


class Check(NamedTuple):
    name: str
    operations: tuple[str, ...]
    run: Callable[[Inputs], Outcome]
    tolerance: float | None = None
    """None is the dtype's own."""


def once(run: Callable[[], Tensor], copies: float = 1) -> Outcome:
    """For work that moves this many times the bytes of its result."""
    result = run()
    return result, Work(run, int(copies * result.nbytes))
