"""Prompts for a load test: generated from a seed, or read from a file."""

import json
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

from onward_protocol.errors import OnwardError

MAX_GENERATED_WORDS = 100_000_000
MAX_LINE_LENGTH = 16_000_000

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


def read_prompts(path: Path, count: int) -> list[str]:
    """Up to `count` prompts, one a line: plain text, or JSON objects with a `prompt` field."""
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = islice(_filled_lines(file, path), count)
            prompts = [_from_json(line, place) if is_json else line for place, line in lines]
    except UnicodeDecodeError:
        raise OnwardError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise OnwardError(f"cannot read {path}: {error.strerror}") from None
    if not prompts:
        raise OnwardError(f"{path} holds no prompts")
    return prompts


def _filled_lines(file: TextIO, path: Path) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), start=1):
        place = f"{path}, line {number}"
        if len(line) > MAX_LINE_LENGTH:
            raise OnwardError(f"{place} is longer than {MAX_LINE_LENGTH:,} characters")
        if "\0" in line:
            raise OnwardError(f"{place} holds a NUL character; save the file as UTF-8 text")
        if text := line.strip():
            yield place, text


def _from_json(line: str, place: str) -> str:
    try:
        prompt = json.loads(line)["prompt"]
    except (ValueError, KeyError, TypeError, RecursionError):
        prompt = None
    if not isinstance(prompt, str) or not prompt:
        raise OnwardError(f'{place} is not a JSON object like {{"prompt": "some text"}}')
    return prompt
