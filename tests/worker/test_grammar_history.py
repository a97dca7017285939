"""A mask, and whether there is one, depend only on the grammar and the tokens before it."""

import random

import numpy as np
import pytest
from llguidance import LLMatcher, LLParserLimits

from onward_protocol.hub.model_files import ModelFiles
from onward_worker.tasks.generate.guidance import matching
from onward_worker.tasks.generate.guidance.matching import CompiledGrammar
from onward_worker.tasks.generate.guidance.vocabulary import Vocabulary, as_mask
from tests.checkpoints import SMOL_135M
from tests.worker.batches import ints

EOS, SIZE = 2, 49152
GRAMMARS = {
    "words": r"start: /(\w+\s?){1,100}/",
    "suffix": "start: /[a-z ]*a[a-z ]{200}/",
    "alike": 'start: (("a" X "1") | ("b" X "2"))+\nX: /x+/',
    "tokens": 'start: (/[ab]+/ <[1]>)+ "."',
    "json": 'start: %json {"type": "array", "items": {"type": ["integer", "array", "null"]}}',
}
UNLIMITED = LLParserLimits(step_lexer_fuel=10**9, initial_lexer_fuel=10**9)


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(ModelFiles(SMOL_135M), SIZE, frozenset({EOS}))


def source_of(name):
    return '%llguidance {"no_forcing": true}\n' + GRAMMARS[name]


def compiled(name, vocabulary):
    return CompiledGrammar(source_of(name).encode(), vocabulary)


def allowed(grammar, sequence, tokens):
    mask = grammar.mask(sequence, ints(tokens), as_mask([EOS], SIZE // 32))
    return [] if mask is None else tokens_in(mask)


def tokens_in(mask):
    return np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").nonzero()[0].tolist()


def wander(grammar, seed, steps):
    """Three sequences that go on, draft wrongly, step back, and lose their place."""
    rng, sequences = random.Random(seed), [[], [], []]
    for _ in range(steps):
        tokens = sequences[key := rng.randrange(3)]
        yield list(tokens), (choices := allowed(grammar, key, tokens))
        if not choices or tokens[-1:] == [EOS] or rng.random() < 0.15:
            del tokens[-rng.randint(1, 3) :]
            if before := allowed(grammar, "other", tokens):
                tokens.append(rng.choice(before))
        else:
            tokens.append(rng.choice(choices) if rng.random() < 0.9 else rng.randrange(SIZE))
        if rng.random() < 0.04:
            grammar.keep_only(rng.sample(range(3), rng.randrange(3)))


@pytest.mark.parametrize("name", GRAMMARS)
def test_masks_are_those_of_a_new_matcher_without_limits(vocabulary, name):
    for tokens, found in wander(compiled(name, vocabulary), 0, 150):
        tokenizer = vocabulary.tokenizer.result()
        matcher = LLMatcher(tokenizer, source_of(name), log_level=0, limits=UNLIMITED)
        has_read = matcher.try_consume_tokens(tokens) == len(tokens)
        assert found == (tokens_in(matcher.compute_bitmask()) if has_read else [])


@pytest.mark.parametrize(("name", "fuel"), [("words", 250_000), ("suffix", 12_000)])
def test_a_mask_past_the_limit_fails_whatever_came_before(vocabulary, monkeypatch, name, fuel):
    monkeypatch.setattr(matching, "_MAX_FUEL", fuel)
    monkeypatch.setattr(matching, "_MEASURE_EVERY_SECONDS", -1)
    tokenizer, failures = vocabulary.tokenizer.result(), set()
    tokens = tokenizer.tokenize_str("the cat sat on a mat and had a banana at a bazaar " * 2)
    grammar = compiled(name, vocabulary)
    for length in [*range(len(tokens)), *random.Random(0).sample(range(len(tokens)), 10)]:
        found = allowed(grammar, 0, tokens[:length])
        assert found == allowed(compiled(name, vocabulary), 0, tokens[:length])
        failures.add(not found)
    assert failures == {False, True}


def test_an_answer_resumes_at_any_token(vocabulary):
    text = "Once upon a time there was a little girl who lived in a village near the forest"
    tokens = vocabulary.tokenizer.result().tokenize_str(text)
    for length, token in enumerate(tokens):
        assert token in allowed(compiled("words", vocabulary), 0, tokens[:length])


def test_a_rejected_draft_leaves_no_mask_behind(vocabulary):
    a, b, x, one, two = (vocabulary.tokenizer.result().tokenize_str(c)[0] for c in "abx12")
    grammar = compiled("alike", vocabulary)
    assert {one, two} & {*allowed(grammar, 0, [a, x])} == {one}
    assert {one, two} & {*allowed(grammar, 0, [b, x])} == {two}


@pytest.mark.parametrize("name", ["alike", "tokens", "json"])
def test_an_ordinary_grammar_stays_compiled_through_drafts_and_endings(vocabulary, name):
    grammar = compiled(name, vocabulary)
    grammar.keep_only = lambda _: None
    assert len({grammar._lexer for _ in wander(grammar, 1, 300)}) == 1
