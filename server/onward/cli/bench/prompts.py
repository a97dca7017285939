"""Prompts for a load test, and random ones from a seed."""

import random
from typing import Any

from onward_protocol.errors import OnwardError

MAX_GENERATED_WORDS = 100_000_000

Messages = list[dict[str, Any]]
Prompt = str | Messages

# Common enough to be one token each in the usual vocabularies.
_WORDS = """
    time year people way day man thing woman life child world school state family student group
    country problem hand part place case week company system program question work number night
    point home water room mother area money story fact month book eye job word business side kind
    head house service friend father power hour game line end member law car city name team minute
    idea body back parent face level office door health person art history party result change
    morning reason girl moment air teacher force make know take see come think look want give use
    find tell ask seem feel try leave call keep hold turn show hear play run move live bring write
    good new first last long great little old right big high small large next early young few the
    and with from about into over after under between through before because while where
""".split()  # noqa: SIM905


def generate_prompts(count: int, length: int, seed: int) -> list[str]:
    """Prompts of `length` random words, which leave a prefix cache next to nothing to reuse."""
    if count * length > MAX_GENERATED_WORDS:
        raise OnwardError(
            f"{count} prompts of {length} words exceed the limit of {MAX_GENERATED_WORDS:,} words"
        )
    generator = random.Random(seed)
    return [" ".join(generator.choices(_WORDS, k=length)) for _ in range(count)]


def as_text(prompt: Prompt) -> str:
    """For plain completions, which have no roles."""
    if isinstance(prompt, str):
        return prompt
    texts = [message.get("content", "") for message in prompt]
    if not all(isinstance(text, str) for text in texts):
        raise OnwardError("a message's content is not plain text: use --backend openai-chat")
    return "\n\n".join(texts)
