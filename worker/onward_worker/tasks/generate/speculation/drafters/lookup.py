"""Drafts from the request's own text."""

from typing import Self

from onward_protocol.forward import ForwardInput
from onward_worker.tasks.generate.speculation.chains import Chain
from onward_worker.tasks.generate.speculation.drafters.base import Drafter, Means
from onward_worker.tasks.generate.speculation.history import History
from onward_worker.tasks.generate.speculation.odds import Odds


class TextDrafter(Drafter):
    """Expects a phrase that the request already holds to go on as it did then."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._odds = {1: Odds(0.15), 2: Odds(0.35), 3: Odds(0.5), 5: Odds(0.7), 8: Odds(0.85)}
        """By the length of the phrase."""

    @classmethod
    def create(cls, means: Means) -> Self:
        return cls(means.history)

    def chance(self, chain: Chain) -> float:
        guess = self._guess(chain)
        return guess[1].chance if guess else 0.0

    def extend(self, batch: ForwardInput, chains: list[Chain]) -> None:
        for chain in chains:
            if guess := self._guess(chain):
                chain.extend(self._history, *guess)

    def doubt(self) -> None:
        for odds in self._odds.values():
            odds.doubt()

    def _guess(self, chain: Chain) -> tuple[int, Odds] | None:
        best = None
        for length, odds in self._odds.items():
            token = self._history.after_last_repeat(chain.slot, chain.end, length)
            if token is None:
                break
            best = token, odds
        return best
