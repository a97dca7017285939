"""Beam search, as transformers does it, in rounds of one-token sequences.

Each beam's tokens are in the prefix cache from the round before, so a round computes one token
for each beam.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from onward.engine.stream import RequestStream
from onward.generation.logprobs import Score, read_score
from onward_protocol.beams import beam_step, best
from onward_protocol.requests import Submit
from onward_protocol.sampling import SamplerSettings

_Top = list[tuple[int, float]]


@dataclass(frozen=True, slots=True)
class BeamSearch:
    width: int
    length_penalty: float
    min_tokens: int


class Beam(NamedTuple):
    tokens: list[int]
    scores: list[Score]
    logprob: float


class BeamSearcher:
    """For one prompt: `start`, then `best`. Meanwhile the stream holds nothing else."""

    def __init__(self, stream: RequestStream, prompt: Submit, options: BeamSearch) -> None:
        """The prompt's `sampling` gives the length, the stop tokens and the logprobs."""
        sampling = prompt.sampling
        assert sampling is not None
        self.cached_tokens = 0
        self._stream, self._prompt = stream, prompt
        self._sampling, self._options = sampling, options
        # However many of a beam's best tokens are stop tokens, enough others are left.
        wanted = max(options.width + len(sampling.stop_token_ids), sampling.num_logprobs)
        self._one_token = SamplerSettings(max_tokens=1, seed=0, num_logprobs=wanted)

    async def start(self) -> None:
        await self._start_round([Beam([], [], 0.0)])

    async def best(self) -> list[Beam]:
        """As many finished beams as the search is wide, best first."""
        width = self._options.width
        finished: list[Beam] = []
        for length in range(1, self._sampling.max_tokens + 1):
            running, ended = self._step(await self._read_round(), length)
            finished = sorted(finished + ended, key=self._merit, reverse=True)[:width]
            if not running or (
                len(finished) == width and self._merit(running[0]) <= self._merit(finished[-1])
            ):
                break
            await self._start_round(running)
        return finished

    async def _start_round(self, beams: list[Beam]) -> None:
        self._beams = beams
        await self._stream.submit(enumerate(map(self._next_token, beams)))

    def _next_token(self, beam: Beam) -> Submit:
        token_ids = np.append(self._prompt.prompt, np.array(beam.tokens, np.int32))
        return replace(
            self._prompt,
            prompt=token_ids,
            first_row=len(token_ids) - 1,
            sampling=self._one_token,
            logits_processors=None,
        )

    async def _read_round(self) -> list[_Top]:
        """The likeliest tokens of each beam."""
        tops: list[_Top] = [[] for _ in self._beams]
        async for batch in self._stream:
            for sequence, output, [row], _ in batch:
                tops[sequence.index] = read_score(output, row, self._one_token.num_logprobs).top
                if not self._beams[0].tokens:
                    self.cached_tokens = sequence.cached_tokens
        return tops

    def _step(self, tops: list[_Top], length: int) -> tuple[list[Beam], list[Beam]]:
        """The beams that go on, and those that end among the best of this round."""
        width, sampling = self._options.width, self._sampling
        too_short = length <= self._options.min_tokens
        candidates = [
            (index, token, logprob)
            for index, top in enumerate(tops)
            for token, logprob in top
            if not (too_short and token in sampling.stop_token_ids)
        ]
        parents, tokens, logprobs = zip(*candidates, strict=True)
        goes_on = ~np.isin(tokens, sampling.stop_token_ids) & (length < sampling.max_tokens)
        beams = self._beams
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
