"""A grammar, compiled once for all the sequences that follow it, and the tokens that it allows.

llguidance builds a grammar's lexer lazily, and its copies of a matcher share that lexer. Its limits
count only new work, so whether a mask passes them depends on every mask before it. Here the lexer
is only a cache. A mask fails only if it fails on a new lexer that has read nothing but the
sequence's tokens, and a used lexer is trusted only while all its work is well within those limits.
"""

import re
import threading
import time
from collections.abc import Collection, Hashable
from contextlib import suppress

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from onward_protocol.arrays import I32
from onward_worker.tasks.generate.guidance.vocabulary import Vocabulary, as_mask

_MAX_FUEL = 6_000_000
"""For a new lexer to read a sequence and make its next mask. It takes about half a second."""
_MAX_ITEMS = 8_000_000
_TRUSTED_SHARE = 0.5
_QUICK = LLParserLimits()
"""A mask within llguidance's own limits is short enough to be made during a step."""
_PATIENT = LLParserLimits(
    step_lexer_fuel=_MAX_FUEL,
    step_max_items=1_000_000,
    max_items_in_row=50_000,
    precompute_large_lexemes=False,
)
_BYTES_PER_FUEL, _BYTES_PER_ITEM, _BYTES_PER_SOURCE_BYTE = 32, 12, 50
"""llguidance does not report its memory, so these measured ratios stand in."""
_MEASURE_EVERY_SECONDS = 0.02
_TOKENS_AT_ONCE = 16
_NO_TOKENS = np.empty(0, np.int32)
_NO_SUCH_TOKEN = 2**31
_WORK = re.compile(r'\n  "all_items": (\d+),\n  "lexer_cost": (\d+),')


class PastLimit(Exception):
    """The lexer could not make a mask, or has done too much work to be trusted."""


class _GrammarCursor:
    """One sequence's place in a grammar."""

    def __init__(self, start: LLMatcher) -> None:
        self.matcher, self.tokens = start.deep_copy(), _NO_TOKENS
        self.items, self.unmeasured_seconds = 0, 0.0

    def move_to(self, tokens: I32) -> bool:
        """False if the grammar refuses one of them, or the lexer has run out of fuel."""
        done = min(len(tokens), len(self.tokens))
        done = int(min((tokens[:done] != self.tokens[:done]).nonzero()[0], default=done))
        if done < len(self.tokens):
            self.matcher.rollback(len(self.tokens) - done)
            # A rollback keeps the last mask, and would serve it again at a place that looks alike.
            self.matcher.compute_bitmask()
        while piece := tokens[done : done + _TOKENS_AT_ONCE].tolist():
            done += (taken := self.matcher.try_consume_tokens(piece))
            if taken < _TOKENS_AT_ONCE:
                break
            time.sleep(0)  # Reading holds the GIL, which the steps need.
        self.tokens = tokens[:done]
        return done == len(tokens)


class _Lexer:
    def __init__(self, start: LLMatcher, limits: LLParserLimits) -> None:
        self.start, self.limits = start, limits
        self.parsers: dict[Hashable, _GrammarCursor] = {}
        self.fuel, self.unmeasured_seconds = _work(start)[1], 0.0


class CompiledGrammar:
    """Whoever asks for a mask must hold its `lock`."""

    def __init__(self, source: bytes, vocabulary: Vocabulary) -> None:
        self.source, self.lock = source, threading.Lock()
        self.has_grown = False
        """Set whenever its size may have changed."""
        self._vocabulary = vocabulary
        self._lexer: _Lexer | None = None
        self._limits = _QUICK
        self._compiled_fuel = 0
        self._least_items: dict[Hashable, int] = {}
        """Of each sequence's parser, when it was last made anew."""

    @property
    def nbytes(self) -> int:
        """What it takes, or will take once it is compiled again. Parsers are not counted."""
        fuel = lexer.fuel if (lexer := self._lexer) else self._compiled_fuel
        return fuel * _BYTES_PER_FUEL + len(self.source) * _BYTES_PER_SOURCE_BYTE

    def parser_bytes(self, sequence: Hashable) -> int:
        parser = lexer.parsers.get(sequence) if (lexer := self._lexer) else None
        return _BYTES_PER_ITEM * (parser.items if parser else self._least_items.get(sequence, 0))

    def keep_only(self, sequences: Collection[Hashable]) -> None:
        """Frees what the others hold. It needs no lock, and changes no mask."""
        if not sequences:
            self._lexer = None
        elif lexer := self._lexer:
            for sequence in [each for each in [*lexer.parsers] if each not in sequences]:
                lexer.parsers.pop(sequence, None)

    def forget(self, sequence: Hashable) -> None:
        self._least_items.pop(sequence, None)

    def is_quick(self, sequence: Hashable, tokens: I32) -> bool:
        """Whether `cached_mask` has only one token to read, within the tighter limits."""
        if (lexer := self._lexer) is None or lexer.limits is not _QUICK:
            return False
        parser = lexer.parsers.get(sequence)
        return len(tokens) <= (len(parser.tokens) if parser else 0) + 1

    def cached_mask(self, sequence: Hashable, tokens: I32, stops: I32) -> I32 | None:
        """Like `mask`, but raises PastLimit instead of compiling."""
        if (lexer := self._lexer) is None:
            raise PastLimit
        return self._mask_on(lexer, sequence, tokens, stops, decides=False)

    def mask(self, sequence: Hashable, tokens: I32, stops: I32) -> I32 | None:
        """A bit for each token that may follow these, or None if none may.

        The bits of `stops` are set where the grammar is complete.
        """
        if self._vocabulary.tokenizer.result() is None:
            return None
        with suppress(PastLimit):
            return self.cached_mask(sequence, tokens, stops)
        if self._limits is _QUICK:
            with suppress(PastLimit):
                return self._mask_on(self._compile(), sequence, tokens, stops, decides=False)
            self._limits = _PATIENT
        with suppress(PastLimit):
            return self._mask_on(self._compile(), sequence, tokens, stops, decides=True)
        return None

    def _compile(self) -> _Lexer:
        tokenizer = self._vocabulary.tokenizer.result()
        source = self.source.decode(errors="replace")
        assert tokenizer is not None
        start = LLMatcher(tokenizer, source, log_level=0, limits=self._limits)
        if start.is_error():
            raise PastLimit
        self._lexer = lexer = _Lexer(start, self._limits)
        self._compiled_fuel, self.has_grown = lexer.fuel, True
        return lexer

    def _mask_on(
        self, lexer: _Lexer, sequence: Hashable, tokens: I32, stops: I32, *, decides: bool
    ) -> I32 | None:
        started, is_new = time.thread_time(), sequence not in lexer.parsers
        parser = lexer.parsers.get(sequence) or _GrammarCursor(lexer.start)
        lexer.parsers[sequence], matcher = parser, parser.matcher
        has_read = parser.move_to(tokens)
        bits = matcher.compute_bitmask()  # Only this tells a spent lexer from a refused token.
        is_complete = matcher.is_accepting()
        if matcher.is_error():
            self._lexer = None
            raise PastLimit
        lexer.unmeasured_seconds += (seconds := time.thread_time() - started)
        parser.unmeasured_seconds += seconds
        unmeasured = max(lexer.unmeasured_seconds, parser.unmeasured_seconds)
        if decides or unmeasured > _MEASURE_EVERY_SECONDS:
            parser.items, fuel = _work(matcher)
            lexer.fuel = max(lexer.fuel, fuel)  # A matcher knows it as of its last new mask.
            lexer.unmeasured_seconds = parser.unmeasured_seconds = 0
            if is_new:
                self._least_items[sequence] = parser.items
            self.has_grown = True
            if (used := max(lexer.fuel / _MAX_FUEL, parser.items / _MAX_ITEMS)) > _TRUSTED_SHARE:
                self._lexer = None
                if used > 1 or not decides:
                    raise PastLimit
        if not has_read:
            return None
        vocabulary = self._vocabulary
        mask = np.frombuffer(bits, np.int32)[: vocabulary.words] & vocabulary.in_model
        if is_complete:
            tokenizer = vocabulary.tokenizer.result()
            assert tokenizer is not None
            mask = mask & ~as_mask(tokenizer.eos_tokens, len(mask)) | stops
        return mask if mask.any() else None


def _work(matcher: LLMatcher) -> tuple[int, int]:
    """The Earley items that it has made, and all its lexer's fuel. Only an error shows them."""
    probe = matcher.deep_copy()
    probe.consume_token(_NO_SUCH_TOKEN)
    found = _WORK.search(probe.get_error())
    assert found is not None
    return int(found[1]), int(found[2])
