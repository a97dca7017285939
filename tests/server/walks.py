"""A schema's grammar over single bytes: what it accepts, and random outputs that fit it."""

import json
import random

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from onward.structured.chat_format import Constraint, OutputSpec
from onward.structured.grammar.building import sets_in
from onward.structured.grammar.checker import _Bytes, checked_grammar
from onward.structured.parts import Parts
from onward.structured.repeats import RepeatFilter

TOKENIZER = LLTokenizer(TokenizerWrapper(_Bytes()), slices=[])
END = 256
WEIGHTS = np.array([1.0] * 128 + [0.002] * 128 + [200.0])
WEIGHTS[list(b'",ab{[\\')] = [30, 8, 10, 10, 3, 3, 3]


class RandomOutputs:
    def __init__(self, schema):
        form = OutputSpec(Constraint("json", schema, "field"))
        self.matcher = LLMatcher(TOKENIZER, checked_grammar(form), log_level=0)
        self.sets = sets_in(form)

    def has_text(self, text):
        matcher = self.matcher.deep_copy()
        fits = matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()
        return fits and self.filtered(text) == text

    def __contains__(self, value):
        return self.has_text(json.dumps(value, ensure_ascii=False))

    def filtered(self, text):
        """None for an output that would end with `length`."""
        repeats = RepeatFilter(self.sets)
        text = repeats.apply(Parts(content=text), last=True).content
        return None if repeats.is_truncated else text

    def sample(self, count):
        texts = (self._walk(random.Random(seed)) for seed in range(count))
        return [text for text in texts if text is not None]

    def _walk(self, rng):
        matcher, text = self.matcher.deep_copy(), bytearray()
        while len(text) < 2000:
            weights = WEIGHTS * (np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:257] > 0)
            assert not matcher.is_error(), matcher.get_error()
            weights[list(b"]}")] *= 2 + (len(text) / 60) ** 3
            totals = weights.cumsum()
            token = int(totals.searchsorted(rng.random() * totals[-1], "right"))
            if token == END:
                return self.filtered(text.decode())
            matcher.consume_token(token)
            text.append(token)
        return None
