"""Seeded requests for the scripts to send."""

import random
from collections.abc import Iterator
from itertools import cycle

from harness.target import Json, chat
from onward.cli.bench.prompts import generate_prompts

_SCHEMA = {
    "type": "object",
    "properties": {
        "mood": {"enum": ["calm", "tense", "merry"]},
        "characters": {"type": "array", "items": {"type": "string", "maxLength": 20}},
        "story": {"type": "string"},
    },
    "required": ["mood", "characters", "story"],
    "additionalProperties": False,
}
_GRAMMAR = {"type": "json_schema", "json_schema": {"name": "story", "schema": _SCHEMA}}
_KINDS: tuple[Json, ...] = (
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.95},
    {"temperature": 0.7, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    {"temperature": 0, "repetition_penalty": 1.3},
    {"temperature": 0.8, "response_format": _GRAMMAR},
    {"temperature": 1, "n": 3},
)


def story(generator: random.Random, words: int) -> str:
    [topics] = generate_prompts(1, words, generator.getrandbits(62))
    return f"Write a long story with these words: {topics}"


def mixed_requests(max_tokens: int, generator: random.Random) -> Iterator[Json]:
    """Greedy, sampled, penalised, grammar-bound and many-choice requests, in turn."""
    for kind in cycle(_KINDS):
        prompt = story(generator, generator.randint(2, 32))
        length = generator.randint(max_tokens // 2, max_tokens)
        yield chat(prompt, length, seed=generator.getrandbits(62), **kind)


def plain_requests(tokens: int, generator: random.Random) -> Iterator[Json]:
    """Replies average this many tokens, and vary so that they do not all end in one step."""
    while True:
        length = generator.randint(tokens // 2, tokens * 3 // 2)
        yield chat(story(generator, 16), length, ignore_eos=True)
