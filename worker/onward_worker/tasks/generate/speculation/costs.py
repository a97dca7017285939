"""How long a runner's steps take: timed at the start, then corrected by every step."""

import bisect
import dataclasses
import time

import numpy as np

from onward_worker.runner import dummy_batches
from onward_worker.tasks.generate.runner import TextRunner

_LEARNING_RATE = 0.05
_LARGEST_SURPRISE = 0.3
"""Of a prediction. More is usually another program taking the core."""
_KEYS_UNIT = 2000


class StepCosts:
    """Piecewise linear in a step's rows, plus a term for the keys that it reads."""

    def __init__(self, seconds: dict[int, float], stall: float, draft_key_share: float) -> None:
        self._rows, self._seconds = list(seconds), list(seconds.values())
        self._key_seconds = 0.0
        self.stall = stall
        """How long the device idles when a step is launched only after the last has ended."""
        self.draft_key_share = draft_key_share
        """How much of its sequence's keys a draft row has to fetch again."""

    @classmethod
    def measure(cls, runner: TextRunner) -> "StepCosts":
        limits, on_device = runner.limits, runner.overlaps
        sizes = (1, 16, 128, 512) if on_device else (1, 4, 8, 16, 32)
        most = min(limits.max_num_batched_tokens, limits.max_logit_rows, limits.max_model_len)
        timings = {min(size, most): (0.0, 0.0) for size in sizes}
        for rows in timings:
            whole, queueing = runner.ranks.least(
                min(_time(runner, rows) for _ in range(3))
            ).tolist()
            timings[rows] = whole, queueing
        seconds = {rows: whole for rows, (whole, _) in timings.items()}
        return cls(seconds, timings[1][1], 1.0) if on_device else cls(seconds, 0.0, 0.25)

    def keys(self, position: int, drafts: int) -> float:
        return position * (1 + self.draft_key_share * drafts)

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


def _time(runner: TextRunner, rows: int) -> tuple[float, float]:
    """Of a whole step, and of the host's part. An accelerator validates in decode rows."""
    sequences = min(rows, runner.limits.max_num_seqs) if runner.overlaps else 1
    lens = [(rows + index) // sequences for index in range(sequences)]
    batch = dummy_batches.batch(lens, [0] * sequences, lens, runner.limits.block_size)
    group = dummy_batches.idle_sampling(sequences, rows)  # Or whole rows of logits would come back.
    # Equal tokens would all choose the same experts.
    tokens = np.linspace(0, runner.limits.vocab_size, rows, endpoint=False, dtype=np.int32)
    batch = dataclasses.replace(batch, token_ids=tokens, sampling=group)
    started = time.perf_counter()
    launched = runner.launch(batch)
    queued = time.perf_counter()
    launched.wait()
    return time.perf_counter() - started, queued - started
