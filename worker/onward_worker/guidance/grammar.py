"""The tokens that a grammar allows next. Whatever is slow runs beside the steps, not in them."""

import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from onward_protocol.arrays import I32, ceil_div
from onward_protocol.errors import OnwardError
from onward_protocol.model_files import ModelFiles

_THREADS = 32
_NICENESS = 10
_SLOW_SECONDS = 0.005
_FORGETTING = 0.8


class Vocabulary:
    """What all grammars share: the tokens as bytes, and threads that yield to the model's."""

    def __init__(self, files: ModelFiles, size: int, end_tokens: frozenset[int]) -> None:
        self.words = ceil_div(size, 32)
        self.in_model = as_mask(np.arange(size, dtype=np.int32), self.words)
        self.threads = ThreadPoolExecutor(_THREADS, "grammar", _lower_priority)
        # Indexing holds the GIL for a second or so, which must not fall on a request.
        self.tokenizer = self.threads.submit(_index_tokens, files, size, sorted(end_tokens))


class Grammar:
    def __init__(self, source: str, stop_tokens: I32, vocabulary: Vocabulary) -> None:
        self._source, self._vocabulary = source, vocabulary
        self._stop_mask = as_mask(stop_tokens, vocabulary.words)
        self._matcher: LLMatcher | None = None
        self._consumed = np.empty(0, np.int32)
        self._recent_seconds = 0.0
        self._asked, self._job = self._consumed, self._start(self._consumed)

    def mask_after(self, generated: I32) -> Future[I32 | None]:
        """A bit for each token, or None if no token may follow.

        While a job for other tokens is still running, returns that one: ask again once it is done.
        """
        if self._job.done() and not self.has_asked(generated):
            self._asked = generated.copy()
            behind = self._matcher is None or len(generated) > len(self._consumed) + 1
            if behind or self._recent_seconds > _SLOW_SECONDS:
                self._job = self._start(self._asked)
            else:
                self._job = Future()
                self._job.set_result(self._compute(self._asked))
        return self._job

    def has_asked(self, generated: I32) -> bool:
        return np.array_equal(generated, self._asked)

    def close(self) -> None:
        self._job.cancel()

    def _start(self, generated: I32) -> Future[I32 | None]:
        return self._vocabulary.threads.submit(self._compute, generated)

    def _compute(self, generated: I32) -> I32 | None:
        if (tokenizer := self._vocabulary.tokenizer.result()) is None:
            return None
        if self._matcher is None:
            self._matcher = LLMatcher(tokenizer, self._source, log_level=0)
        started, matcher = time.thread_time(), self._matcher
        if not self._move_to(matcher, generated) and not matcher.is_error():
            return None
        mask = np.frombuffer(matcher.compute_bitmask(), np.int32)[: self._vocabulary.words]
        mask = mask & self._vocabulary.in_model
        seconds = time.thread_time() - started
        self._recent_seconds = max(seconds, _FORGETTING * self._recent_seconds)
        if matcher.is_error():  # It would stay so, though these tokens may be only drafts.
            self._matcher, self._consumed = None, generated[:0]
            return None
        if matcher.is_accepting():
            mask = mask & ~as_mask(tokenizer.eos_tokens, len(mask)) | self._stop_mask
        return mask if mask.any() else None

    def _move_to(self, matcher: LLMatcher, generated: I32) -> bool:
        shared = min(len(generated), len(self._consumed))
        shared = min((generated[:shared] != self._consumed[:shared]).nonzero()[0], default=shared)
        if shared < len(self._consumed):
            matcher.rollback(len(self._consumed) - int(shared))
        self._consumed = generated[
            : shared + matcher.try_consume_tokens(generated[shared:].tolist())
        ]
        return len(self._consumed) == len(generated)


def as_mask(tokens: I32 | list[int], words: int) -> I32:
    allowed = np.zeros(words * 32, bool)
    allowed[np.extract(np.less(tokens, len(allowed)), tokens).astype(int)] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)


def _index_tokens(files: ModelFiles, size: int, end_tokens: list[int]) -> LLTokenizer | None:
    """None for a model whose tokens cannot be read, which can still do all but grammars."""
    try:
        definition = files.require("tokenizer.json").read_text("utf-8-sig")
        with suppress(ValueError):
            return LLTokenizer(definition, size, end_tokens or None)
        # The size may not be less than the tokenizer's, as Gemma 3's is.
        return LLTokenizer(definition, None, end_tokens or None)
    except (OnwardError, ValueError):
        return None


def _lower_priority() -> None:
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), min(os.nice(0) + _NICENESS, 19))
