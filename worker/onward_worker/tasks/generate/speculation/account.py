"""The time that drafts have really saved at one level of load."""

_ALLOWANCE = 0.01
"""The share of decoding time that drafts may lose."""
_STARTING_STEPS, _MOST_STEPS = 10, 100
"""The balance at the start and at most, in steps of one row."""
_LEARNING_RATE, _FORGETTING_RATE = 0.02, 0.002


class Account:
    def __init__(self, sequences: int, step_seconds: float) -> None:
        """The starting balance is shared out, since all the sequences bear a loss."""
        self.balance: float = _STARTING_STEPS * step_seconds / sequences**0.5
        self._ceiling = _MOST_STEPS * step_seconds
        self.speedup = 1.0
        self.evenness = self._expected_evenness = min(1.0, 4 / sequences)
        """The share of accepted drafts that spare the batch a step. A step is spared only when
        every sequence is ahead."""

    def book(self, earned: float, spent: float, accepted: int, spared: int) -> None:
        """`spared` counts the accepted drafts that were part of a spared step."""
        self.balance = min(self.balance + earned - spent, self._ceiling)
        self.speedup = max(self.speedup + _LEARNING_RATE * (earned / spent - self.speedup), 1.0)
        surprise = (spared - self.evenness * accepted) / max(accepted, spared, 1)
        self.evenness = min(self.evenness + 2 * _LEARNING_RATE * surprise, 1.0)

    def earn(self, seconds: float) -> None:
        """A decode step has run, with or without drafts."""
        self.balance += _ALLOWANCE * seconds
        self.evenness += _FORGETTING_RATE * max(self._expected_evenness - self.evenness, 0.0)
