"""Beam search, as transformers does it, in rounds of one-token jobs.

Each beam's tokens are in the prefix cache from the round before, so a round computes one token
for each beam.
"""

import asyncio
from collections import deque
from typing import NamedTuple

import numpy as np

from onward.engine.session import RequestStream
from onward.engine.ticket import SequenceState
from onward.generation.generation import BeamSearch, Generation, submit_of
from onward.generation.logprobs import Score, read_score
from onward.inputs.prompt import MOST_OPEN_BYTES_WITH_MEDIA
from onward_protocol.beams import beam_step, best
from onward_protocol.sampling import SamplerSettings

_Top = list[tuple[int, float]]


class Beam(NamedTuple):
    tokens: list[int]
    scores: list[Score]
    logprob: float


class Search:
    """Its first round is submitted at once."""

    def __init__(self, session: RequestStream, generation: Generation, options: BeamSearch) -> None:
        self._session, self._generation, self._options = session, generation, options
        sampling = generation.sampling
        # However many of a beam's best tokens are stop tokens, enough others are left.
        wanted = max(options.width + len(sampling.stop_token_ids), sampling.num_logprobs)
        self._sampling = SamplerSettings(max_tokens=1, seed=0, num_logprobs=wanted)
        self._open: dict[SequenceState, Beam] = {}
        self._waiting = deque[Beam]()
        self.first_ticket = self._submit(Beam([], [], 0.0))

    async def best(self) -> list[Beam]:
        """As many finished beams as the search is wide, best first."""
        width, sampling = self._options.width, self._generation.sampling
        finished: list[Beam] = []
        for length in range(1, sampling.max_tokens + 1):
            running, ended = self._step(await self._tops(), length)
            finished = sorted(finished + ended, key=self._merit, reverse=True)[:width]
            if not running or (
                len(finished) == width and self._merit(running[0]) <= self._merit(finished[-1])
            ):
                break
            self._open, self._waiting = {}, deque(running)
        return finished

    def _submit(self, beam: Beam) -> SequenceState:
        prompt = self._generation.prompt
        last = len(prompt.token_ids) + len(beam.tokens) - 1
        ticket = self._session.submit(submit_of(prompt, beam.tokens, last, self._sampling))
        self._open[ticket] = beam
        return ticket

    async def _tops(self) -> list[_Top]:
        """The likeliest tokens of each beam of this round."""
        tops: dict[SequenceState, _Top] = {}
        media = self._generation.prompt.media_bytes
        while (running := len(self._open) - len(tops)) or self._waiting:
            if self._waiting and running * media < MOST_OPEN_BYTES_WITH_MEDIA:
                self._submit(self._waiting.popleft())
                if media:
                    await asyncio.sleep(0)  # Copying them held the event loop.
                continue
            for ticket, output, [row], _ in await self._session.receive():
                tops[ticket] = read_score(output, row, self._sampling.num_logprobs).top
        return [tops[ticket] for ticket in self._open]

    def _step(self, tops: list[_Top], length: int) -> tuple[list[Beam], list[Beam]]:
        """The beams that go on, and those that end among the best of this round."""
        width, sampling = self._options.width, self._generation.sampling
        too_short = length <= self._generation.text.min_tokens
        candidates = [
            (index, token, logprob)
            for index, top in enumerate(tops)
            for token, logprob in top
            if not (too_short and token in sampling.stop_token_ids)
        ]
        parents, tokens, logprobs = zip(*candidates, strict=True)
        goes_on = ~np.isin(tokens, sampling.stop_token_ids) & (length < sampling.max_tokens)
        beams = list(self._open.values())
        scores = np.array([beam.logprob for beam in beams])
        totals, running = beam_step(scores, np.array(parents), logprobs, goes_on, width)

        def longer(index: int) -> Beam:
            parent, token, logprob = candidates[index]
            beam, score = beams[parent], Score(logprob, tops[parent])
            return Beam([*beam.tokens, token], [*beam.scores, score], float(totals[index]))

        ended = [index for index in best(totals, width) if not goes_on[index]]
        return list(map(longer, running)), list(map(longer, ended))

    def _merit(self, beam: Beam) -> float:
        return beam.logprob / float(len(beam.tokens) ** self._options.length_penalty)
