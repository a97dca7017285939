"""Parsing in pieces against parsing at once."""

import json
import random
from contextlib import suppress

import pytest
from pydantic_core import from_json

from onward.bodies import pieces
from onward.bodies.schema import parse_json
from onward.errors import RequestError

STRINGS = [json.dumps(s) for s in ("", "a", ",", "[{", "}],", '"', "\\", '\\",[', "é:")]


def random_json(draw, depth=0):
    """Its objects repeat keys."""
    kind, space = draw.randrange(4 if depth < 4 else 2), draw.choice(["", " ", "\n"])
    if kind < 2:
        return space + draw.choice(STRINGS if kind else ["1", "-2.5", "null", "NaN"])
    values = [random_json(draw, depth + 1) + space for _ in range(draw.randrange(5))]
    if kind == 2:
        return f"[{space}{','.join(values)}]"
    return "{" + ",".join(f"{draw.choice(STRINGS)}{space}:{value}" for value in values) + "}"


def outcome(parse, text):
    with suppress(ValueError):
        return repr(parse(text, allow_inf_nan=False))


@pytest.mark.parametrize("size", [1, 7, 40])
def test_pieces_give_the_same_value_or_the_same_refusal(monkeypatch, size):
    monkeypatch.setattr(pieces, "_PIECE_BYTES", size)
    draw = random.Random(size)
    for _ in range(1500):
        text = random_json(draw)
        at = draw.randrange(len(text))
        damaged = text[:at] + draw.choice(' ,:[]{}"\\') + text[at + draw.randrange(2) :]
        for case in (text.encode(), bytearray(damaged.encode())):
            assert outcome(pieces.from_json_in_pieces, case) == outcome(from_json, case), case


def test_a_long_body_is_parsed_in_pieces():
    fields = {"prompt": [list(range(70_000))] * 2, "seed": 1}
    assert parse_json(json.dumps(fields).encode()) == fields
    with pytest.raises(RequestError, match="not valid JSON: trailing comma between bytes"):
        parse_json(json.dumps(fields).encode()[:-1] + b",}")
