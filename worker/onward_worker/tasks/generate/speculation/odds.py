"""How often drafts of one kind are accepted."""

_MEMORY = 200
_PRIOR_WEIGHT = 4


class Odds:
    """An average that starts at a guess, and in time follows the most recent drafts."""

    def __init__(self, guess: float) -> None:
        self.chance = guess
        self._seen = _PRIOR_WEIGHT

    def observe(self, accepted: bool) -> None:
        self._seen = min(self._seen + 1, _MEMORY)
        self.chance += (accepted - self.chance) / self._seen

    def doubt(self) -> None:
        """It has had no news for a while, so the next counts for more."""
        self._seen = min(self._seen, _PRIOR_WEIGHT)
