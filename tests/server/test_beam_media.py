"""A search bounds the copies of its prompt's media."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from onward.endpoints.planning import _beams
from onward.endpoints.requests import CompletionRequest
from onward.engine.request import SequenceState
from onward.errors import RequestError
from onward.generation import beams
from onward.generation.generation import BeamSearch, Generation, TextOptions
from onward.generation.logprobs import Score
from onward.inputs.prompt import Prompt
from onward_protocol.multimodal import Media
from onward_protocol.sampling import SamplerSettings


def test_only_so_many_beams_are_in_flight(monkeypatch):
    rows = np.zeros((1, 4), np.float32)
    monkeypatch.setattr(beams, "MOST_OPEN_BYTES_WITH_MEDIA", 3 * rows.nbytes)
    monkeypatch.setattr(beams, "read_score", lambda *_: Score(0, [(t, -t) for t in range(8)]))
    running, counts = [], []

    def submit(job):
        running.append(SequenceState(job))
        counts.append(len(running))
        return running[-1]

    async def receive():
        return [(running.pop(), None, [0], 0)]

    prompt = Prompt([0], media=(Media(0, 1, "", embeddings=rows),), media_bytes=rows.nbytes)
    generation = Generation(prompt, SamplerSettings(max_tokens=2, seed=0), None, TextOptions())
    session = SimpleNamespace(submit=submit, receive=receive)
    best = asyncio.run(beams.Search(session, generation, BeamSearch(8, 1)).best())
    assert counts == [1, 1, 2, 3, 3, 3, 3, 3, 3]
    assert [beam.tokens for beam in best[:3]] == [[0, 0], [0, 1], [1, 0]]


def test_a_search_too_wide_for_its_media_is_refused():
    body = CompletionRequest(prompt="a", use_beam_search=True, n=11)
    with pytest.raises(RequestError, match="100 MiB of media the limit is 10"):
        _beams(body, (), 100 << 20)
