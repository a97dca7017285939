"""The search over a catalogue, with made-up logprobs, against scoring every item."""

import json
import random
from functools import cache

import numpy as np
import pytest

from onward_protocol.errors import ProtocolError
from onward_protocol.recommendation import CatalogueSearch
from onward_worker.tasks.recommendation.catalogue import Catalogue
from onward_worker.tasks.recommendation.search import Beams


@cache
def logprob(prefix):
    return np.float32(-3 * random.Random(str(prefix)).random())


def score(tokens):
    return sum(float(logprob(tokens[: n + 1])) for n in range(len(tokens)))


def catalogue_of(items):
    return Catalogue((line, name, list(items[name])) for line, name in enumerate(items, 1))


def search(items, width, count, excluded=(), model=logprob):
    beams = Beams(
        catalogue_of(items), CatalogueSearch(width, count, json.dumps(list(excluded)).encode())
    )
    prefixes = [()]
    while len(beams):
        assert len(beams) == len(prefixes) <= width
        asked = [(*prefixes[beam], int(t)) for beam, t in zip(*beams.candidates(), strict=True)]
        chosen = beams.advance(np.array(list(map(model, asked)), np.float32))
        prefixes = [(*prefixes[beam], int(t)) for beam, t in zip(*chosen, strict=True)]
    found = beams.found()
    return json.loads(found.ids), found.scores.tolist()


def plain_search(items, width):
    """Every item whose prefixes all stayed among the best."""
    beams, reached = {()}, set()
    for n in range(1, max(map(len, items.values()), default=0) + 1):
        alive = [tokens for tokens in items.values() if tokens[: n - 1] in beams]
        reached |= {tokens for tokens in alive if len(tokens) == n}
        beams = set(sorted({t[:n] for t in alive if len(t) > n}, key=score, reverse=True)[:width])
    return [name for name in items if items[name] in reached]


@pytest.mark.parametrize("is_exhaustive", [False, True])
def test_items_that_share_prefixes_or_all_tokens_or_differ_in_length(is_exhaustive):
    for seed in range(150):
        rng = random.Random(seed)
        items = {
            rng.choice([n, f"é{n}"]): tuple(rng.choices(range(4), k=rng.randint(1 + seed % 3, 4)))
            for n in range(rng.randint(1, 60))
        }
        excluded = rng.sample(list(items), rng.choice([0, len(items) // 2, len(items)]))
        left = {name: tokens for name, tokens in items.items() if name not in excluded}
        width = 64 if is_exhaustive else rng.randint(1, 8)
        count = rng.randint(1, width)
        ids, scores = search(items, width, count, [*excluded, "unknown", *excluded[:2]])
        reached = left if is_exhaustive else plain_search(left, width)
        assert ids == sorted(reached, key=lambda name: -score(items[name]))[:count]
        assert len(ids) == min(count, len(left))
        assert scores == pytest.approx([score(items[name]) for name in ids])


def test_a_number_and_its_text_exclude_the_same_item():
    assert search({1: (1,), "2": (2,), "03": (3,)}, 3, 3, ["1", 2, 3])[0] == ["03"]


@pytest.mark.parametrize("excluded", [b"", b"{}", b"[1.5]", b"[true]", b"[[1]]", b"[\xff]"])
def test_malformed_exclusions_are_refused(excluded):
    with pytest.raises(ProtocolError, match="excluded ids"):
        Beams(catalogue_of({"a": (1,)}), CatalogueSearch(1, 1, excluded))


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_logprob_that_is_not_finite_ends_the_search_with_a_score_that_says_so(bad):
    items = {"a": (1, 1, 1), "b": (1, 2, 1), "c": (2,)}
    _, scores = search(items, 2, 2, model=lambda prefix: bad if prefix == (1, 2) else -1)
    assert np.isnan(scores).any()
