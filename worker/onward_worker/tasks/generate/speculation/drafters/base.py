"""What the speculator asks of a drafter."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple, Self

from onward_protocol.forward import ForwardInput
from onward_worker.runner.base import Launched
from onward_worker.tasks.generate.runner import TextRunner
from onward_worker.tasks.generate.speculation.chains import Chain
from onward_worker.tasks.generate.speculation.history import History


class Means(NamedTuple):
    """What drafters can work with."""

    history: History
    runner: TextRunner | None
    """Of a model that drafts."""
    shares_cache: bool
    """Whether that model writes to the target's KV cache."""


class Drafter(ABC):
    needs_next_tokens: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def create(cls, means: Means) -> Self | None:
        """None if it cannot work with these."""

    @abstractmethod
    def chance(self, chain: Chain) -> float:
        """That its next draft for this chain would be accepted."""

    def seconds(self, chains: list[Chain]) -> float:
        """The time to draft one more token for each chain."""
        return 0.0

    def preparation(self, chains: list[Chain]) -> float:
        """The time that it needs once, beforehand."""
        return 0.0

    @abstractmethod
    def extend(self, batch: ForwardInput, chains: list[Chain]) -> None:
        """Add one draft to each chain that it has one for."""

    def follow(self, batch: ForwardInput, launched: Launched) -> None:  # noqa: B027
        """The model has been given this step."""

    def rewind(self, slot: int, position: int) -> None:  # noqa: B027
        """The slot's tokens from here on are not those that it saw."""

    @abstractmethod
    def doubt(self) -> None:
        """Its chance has not been tested lately."""
