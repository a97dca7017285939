"""How much of a prompt one step may read while streams are waiting for their next token."""

from onward_scheduler.batch import Batch

_STEP_SECONDS = 0.25
_LEAST_TOKENS = 32
"""Fewer would save little time, because a step reads all the weights anyway."""
_DOUBLING_POSITION = 2048
"""Roughly where attention makes a small model's token cost twice as much."""


class PrefillBudget:
    def __init__(self) -> None:
        self._work: float | None = None
        """What fits in a step, counted in tokens at position 0."""

    def allowance(self, batch: Batch, position: int, share: float) -> int:
        """How many more tokens the batch may read at this position, in its share of the time."""
        if self._work is None:
            return batch.tokens_left
        decodes = len(batch.sequences) - len(batch.chunks)
        least = max(_LEAST_TOKENS, decodes) - sum(map(len, batch.chunks))
        return max(int((share * self._work - _work(batch)) / _cost(position)), least)

    def learn(self, batch: Batch, seconds: float) -> None:
        if batch.chunks and seconds:
            fitting = _work(batch) * _STEP_SECONDS / seconds
            # A small, quick step is mostly overhead, so it does not show that less would fit.
            self._work = max(fitting, self._work or 0) if seconds < _STEP_SECONDS else fitting


def _work(batch: Batch) -> float:
    return sum(len(chunk) * _cost(chunk.start) for chunk in batch.chunks)


def _cost(position: int) -> float:
    return 1 + position / _DOUBLING_POSITION
