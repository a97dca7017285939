"""How long a runner's steps take: timed at the start, then corrected by every step."""

import bisect
import time

from onward_worker.runner import trials
from onward_worker.runner.text import TextRunner

_LEARNING_RATE = 0.05
_LARGEST_SURPRISE = 0.3
"""Of a prediction. More is usually another program taking the core."""
_KEYS_UNIT = 2000
_DRAFT_KEY_SHARE = 0.25
"""A sequence's later rows find its keys already fetched."""


class StepCosts:
    """Piecewise linear in a step's rows, plus a term for the keys that it reads."""

    def __init__(self, runner: TextRunner) -> None:
        sizes = (1, 16, 128, 512) if runner.overlaps else (1, 4, 8, 16, 48)
        limits = runner.limits
        most = min(limits.max_num_batched_tokens, limits.max_logit_rows, limits.max_model_len)
        self._rows = [size for size in sizes if size < most] + [most] * (most <= sizes[-1])
        timings = [min(_time(runner, rows) for _ in range(3)) for rows in self._rows]
        self._seconds = [whole for whole, _ in timings]
        self.stall = timings[0][1] if runner.overlaps else 0.0
        """How long the device stands idle when a step is launched only after the last has ended."""
        self._key_seconds = 0.0

    def predict(self, rows: int, keys: float = 0.0) -> float:
        low, high, share = self._between(rows)
        # More rows never take less time, whatever noise suggests.
        rise = max(self._seconds[high] - self._seconds[low], 0.0)
        return self._seconds[low] + share * rise + self._key_seconds * keys / _KEYS_UNIT

    def learn(self, rows: int, keys: float, seconds: float) -> None:
        predicted = self.predict(rows, keys)
        bound = _LARGEST_SURPRISE * predicted
        error = min(max(seconds - predicted, -bound), bound)
        (low, high, share), load = self._between(rows), keys / _KEYS_UNIT
        share = min(share, 1.0)
        step = _LEARNING_RATE * error / ((1 - share) ** 2 + share**2 + load**2)
        self._seconds[low] += step * (1 - share)
        self._seconds[high] += step * share
        self._key_seconds = max(self._key_seconds + step * load, 0.0)

    def _between(self, rows: int) -> tuple[int, int, float]:
        high = min(bisect.bisect_right(self._rows, rows), len(self._rows) - 1)
        low = max(high - 1, 0)
        return low, high, (rows - self._rows[low]) / max(self._rows[high] - self._rows[low], 1)


def keys_read(position: int, drafts: int) -> float:
    return position * (1 + _DRAFT_KEY_SHARE * drafts)


def _time(runner: TextRunner, rows: int) -> tuple[float, float]:
    batch = trials.batch([rows], [0], [rows], runner.limits.block_size)
    started = time.perf_counter()
    launched = runner.launch(batch)
    queued = time.perf_counter()
    launched.wait()
    return time.perf_counter() - started, queued - started
