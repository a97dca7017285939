"""The model's tokens, as grammars and masks see them."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from llguidance import LLTokenizer

from onward_protocol.arrays import I32, ceil_div
from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles

_THREADS = 32
_NICENESS = 10


class Vocabulary:
    """What all grammars share: the tokens as bytes, and threads that yield to the model's."""

    def __init__(self, files: ModelFiles, size: int, end_tokens: frozenset[int]) -> None:
        self.words = ceil_div(size, 32)
        self.in_model = as_mask(np.arange(size, dtype=np.int32), self.words)
        self.threads = ThreadPoolExecutor(_THREADS, "grammar", _lower_priority)
        # Indexing holds the GIL for a second or so, which must not fall on a request.
        self.tokenizer = self.threads.submit(_index_tokens, files, size, sorted(end_tokens))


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
