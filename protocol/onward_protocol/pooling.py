"""Models that answer a text with one vector instead of with tokens."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Pooling:
    """Each sequence is read whole, in one logits-only step. Its one row is its vector."""

    size: int
