"""Decides when and where grammar masks are made: in the step if quick, or else on a thread.

Each tenant has a budget of time and memory. Past it, only that tenant waits.
"""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np

from onward_protocol.arrays import I32
from onward_worker import host
from onward_worker.tasks.generate.guidance.matching import CompiledGrammar, PastLimit
from onward_worker.tasks.generate.guidance.vocabulary import Vocabulary, as_mask

_MAX_THREADS = 4
_MAX_BYTES = 256 << 20
_SMALL_BYTES = 2 << 20
"""What a sequence may take without ever waiting. Ordinary grammars take less."""
_TRIM_BYTES = 4 << 20
"""Once this much is free, it is worth giving back to the system."""
_SECONDS_PER_SOURCE_BYTE = 1e-6
"""A guess at the time to compile, which puts small grammars first."""

MaskJob = Future[I32 | None]

_SLOW_SECONDS = 0.005
_DECAY = 0.8


class _QueuedMask(NamedTuple):
    compute: Callable[[], I32 | None]
    job: MaskJob


class GrammarBudget:
    """One tenant's share of the time and memory that grammars take.

    The oldest sequences get memory first, so every tensor rank lets the same one go on.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.step_seconds = 0.0
        """What its masks may still add to this step."""
        self.waiting: set[Hashable] = set()
        """The sequences that get no mask until older ones free some memory."""
        self.running: dict[CompiledGrammar, MaskJob] = {}
        self._vocabulary, self._lock = vocabulary, threading.RLock()
        self._sequences: dict[Hashable, CompiledGrammar] = {}
        self._grammars: dict[bytes, CompiledGrammar] = {}
        self._tasks: dict[CompiledGrammar, dict[Hashable, _QueuedMask]] = {}
        self._seconds: dict[CompiledGrammar, float] = {}
        self._used = self._peak = 0
        self._has_changed = self._has_left = False

    @property
    def is_idle(self) -> bool:
        return not (self._sequences or self.running)

    def join(self, sequence: Hashable, source: bytes) -> CompiledGrammar:
        with self._lock:
            if source not in self._grammars:
                grammar = self._grammars[source] = CompiledGrammar(source, self._vocabulary)
                self._seconds[grammar] = len(source) * _SECONDS_PER_SOURCE_BYTE
            grammar = self._sequences[sequence] = self._grammars[source]
            self._has_changed = True
            return grammar

    def leave(self, sequence: Hashable) -> None:
        """Its grammar lasts until `settle`, for any sequence that takes its place."""
        with self._lock:
            self._sequences.pop(sequence).forget(sequence)
            self._has_changed = self._has_left = True

    def submit(self, sequence: Hashable, compute: Callable[[], I32 | None]) -> MaskJob:
        """The sequence's last job must be done or cancelled."""
        with self._lock:
            tasks = self._tasks.setdefault(self._sequences[sequence], {})
            task = tasks[sequence] = _QueuedMask(compute, Future())
            self.settle()
            return task.job

    def settle(self) -> None:
        """Frees what nobody needs or may keep, and starts the jobs whose turn it is."""
        with self._lock:
            if self._has_changed or any(each.has_grown for each in self._grammars.values()):
                self._share_memory()
                if self.waiting:  # Without its cache, one of them may fit after all.
                    self._share_memory()
            while len(self.running) < _MAX_THREADS and (turn := self._next_turn()):
                grammar, task = turn
                self.running[grammar] = task.job
                self._vocabulary.threads.submit(self._run, grammar, task)
            if self._has_left and not self.running and self._peak - self._used > _TRIM_BYTES:
                self._peak, self._has_left = self._used, False
                self._vocabulary.threads.submit(host.return_freed_memory)

    def _share_memory(self) -> None:
        kept: dict[CompiledGrammar, set[Hashable]] = {}
        for grammar in self._sequences.values():
            kept[grammar], grammar.has_grown = set(), False
        used, waiting = 0, set()
        for sequence, grammar in self._sequences.items():
            needed = grammar.parser_bytes(sequence) + (0 if kept[grammar] else grammar.nbytes)
            if used and needed > _SMALL_BYTES and used + needed > _MAX_BYTES:
                waiting.add(sequence)
            else:
                used += needed
                kept[grammar].add(sequence)
        for grammar in list(self._grammars.values()):
            grammar.keep_only(kept.get(grammar, ()))
            if grammar not in kept:
                self._peak = max(self._peak, grammar.nbytes)
                del self._grammars[grammar.source], self._seconds[grammar]
                self._tasks.pop(grammar, None)
        self.waiting, self._has_changed = waiting, False
        self._used, self._peak = used, max(self._peak, used)

    def _next_turn(self) -> tuple[CompiledGrammar, _QueuedMask] | None:
        """The grammar that has had the least time goes first, so a cheap one passes costly ones."""
        for grammar in sorted(self._tasks.keys() - self.running, key=self._seconds.__getitem__):
            tasks = self._tasks[grammar]
            for sequence in [each for each in tasks if each not in self.waiting]:
                if (task := tasks.pop(sequence)).job.set_running_or_notify_cancel():
                    return grammar, task
            if not tasks:
                del self._tasks[grammar]
        return None

    def _run(self, grammar: CompiledGrammar, task: _QueuedMask) -> None:
        started = time.thread_time()
        try:
            with grammar.lock:
                mask = task.compute()
            task.job.set_result(mask)
        except Exception as error:
            task.job.set_exception(error)
        with self._lock:
            del self.running[grammar]
            if grammar in self._seconds:
                self._seconds[grammar] += time.thread_time() - started
            else:  # Its last sequence has left meanwhile.
                self._peak = max(self._peak, grammar.nbytes)
                grammar.keep_only(())
            self.settle()


class GrammarMasks:
    """One sequence's masks. Whatever is slow runs beside the steps, not in them."""

    def __init__(
        self, source: bytes, stop_tokens: I32, vocabulary: Vocabulary, budget: GrammarBudget
    ) -> None:
        self._budget, self._key = budget, object()
        self.compiled = budget.join(self._key, source)
        self._stops = as_mask(stop_tokens, vocabulary.words)
        self._recent_seconds = 0.0
        self._asked: I32 | None = None
        self._job: MaskJob | None = None

    def prepare(self, generated: I32) -> None:
        """Starts to compile and to catch up, so that it overlaps the prefill."""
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
            self._recent_seconds = max(seconds, _DECAY * self._recent_seconds)
        return mask


def _is_over(job: MaskJob) -> bool:
    """One that has not begun is cancelled."""
    return job.done() or job.cancel()
