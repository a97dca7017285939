"""One sequence's masks. Whatever is slow runs beside the steps, not in them."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import numpy as np

from onward_protocol.arrays import I32
from onward_worker.tasks.generate.guidance.budget import Budget, MaskJob
from onward_worker.tasks.generate.guidance.matching import PastLimit
from onward_worker.tasks.generate.guidance.vocabulary import Vocabulary, as_mask

_SLOW_SECONDS = 0.005
_FORGETTING = 0.8


class Grammar:
    def __init__(
        self, source: bytes, stop_tokens: I32, vocabulary: Vocabulary, budget: Budget
    ) -> None:
        self._budget, self._key = budget, object()
        self.compiled = budget.join(self._key, source)
        self._stops = as_mask(stop_tokens, vocabulary.words)
        self._recent_seconds = 0.0
        self._asked: I32 | None = None
        self._job: MaskJob | None = None

    def prepare(self, generated: I32) -> None:
        """Starts to compile and to catch up, so that it overlaps the reading of the prompt."""
        if not self.compiled.is_quick(self._key, generated):
            self._start(generated)

    def mask_after(self, generated: I32) -> MaskJob:
        """A bit for each token, or None if no token may follow.

        While a job for other tokens is still running, returns that one: ask again once it is done.
        """
        if (job := self._job) and (job.running() or (job.done() and self.has_asked(generated))):
            return job
        if self._is_quick(generated) and (made := self._make_now(generated)):
            return made
        if job and not job.cancelled() and (self.has_asked(generated) or not _is_over(job)):
            return job
        return self._start(generated)

    def has_asked(self, generated: I32) -> bool:
        return self._asked is not None and np.array_equal(generated, self._asked)

    def close(self) -> None:
        if self._job:
            self._job.cancel()
        self._budget.leave(self._key)

    def _is_quick(self, generated: I32) -> bool:
        budget = self._budget
        if budget.step_seconds <= 0 or self._key in budget.waiting:
            return False
        is_slow = self._recent_seconds > _SLOW_SECONDS
        return not is_slow and self.compiled.is_quick(self._key, generated)

    def _make_now(self, generated: I32) -> MaskJob | None:
        started, compiled = time.monotonic(), self.compiled
        has_lock = compiled.lock.acquire(timeout=self._budget.step_seconds)
        try:
            if not has_lock or (self._job and not _is_over(self._job)):
                return None
            mask = self._timed(compiled.cached_mask, generated)
        except PastLimit:
            return None
        finally:
            if has_lock:
                compiled.lock.release()
            self._budget.step_seconds -= time.monotonic() - started
        self._asked, self._job = generated, Future()
        self._job.set_result(mask)
        return self._job

    def _start(self, generated: I32) -> MaskJob:
        compute = partial(self._timed, self.compiled.mask, generated)
        self._asked, self._job = generated, self._budget.submit(self._key, compute)
        return self._job

    def _timed(self, make: Callable[[object, I32, I32], I32 | None], generated: I32) -> I32 | None:
        started, was_ready = time.thread_time(), self.compiled.is_quick(self._key, generated)
        mask = make(self._key, generated, self._stops)
        if was_ready:  # Compiling and catching up say nothing of the next mask.
            seconds = time.thread_time() - started
            self._recent_seconds = max(seconds, _FORGETTING * self._recent_seconds)
        return mask


def _is_over(job: MaskJob) -> bool:
    """One that has not begun is cancelled."""
    return job.done() or job.cancel()
