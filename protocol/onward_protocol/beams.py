"""The step of a beam search, which the server takes over text and the worker over a catalogue."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Scores = NDArray[np.float64]
Indices = NDArray[np.intp]


def beam_step(
    scores: Scores, beams: Indices, logprobs: ArrayLike, may_go_on: ArrayLike, width: int
) -> tuple[Scores, Indices]:
    """Each candidate adds a token, with its logprob, to one of the beams that have these scores.

    Returns the score of every candidate, and the candidates that are the next beams, best first.
    """
    totals: Scores = scores[beams] + np.asarray(logprobs)
    going_on = np.flatnonzero(may_go_on)
    return totals, going_on[best(totals[going_on], width)]


def best(scores: Scores, count: int) -> Indices:
    """Where the highest are, best first. Of equal ones, the earlier wins."""
    floor = -np.partition(-scores, count)[count] if count < len(scores) else -np.inf
    kept = np.flatnonzero(~(scores < floor))
    return kept[np.argsort(-scores[kept], kind="stable")[:count]]
