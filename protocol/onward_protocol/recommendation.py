"""A beam search over a catalogue, which the worker runs in the step that ends a prompt."""

from dataclasses import dataclass

from onward_protocol.arrays import F32
from onward_protocol.errors import ProtocolError
from onward_protocol.limits import (
    BatchGroup,
    BatchShape,
    RequestPart,
    RequestShape,
    WorkerInfo,
    check_limit,
    check_value,
)

MAX_BEAMS = 512
MAX_EXCLUDED_BYTES = 1 << 20
_EXCLUDED_BYTES_PER_ROW = 4096
"""So that a step's exclusions fit in a frame."""


@dataclass(frozen=True, slots=True)
class CatalogueSearch(RequestPart):
    width: int
    count: int
    """How many of the best items are wanted."""
    excluded: bytes = b"[]"
    """A JSON array of ids."""

    @property
    def row_cost(self) -> int:
        return max(self.width, len(self.excluded) // _EXCLUDED_BYTES_PER_ROW)

    def check(self, request: RequestShape, limits: WorkerInfo) -> None:
        if request.num_parts > 1 or request.prompt_rows > 1:
            raise ProtocolError("a search has one row, and neither tokens nor logits")
        self.check_values()

    def check_values(self) -> None:
        check_value("a search's width", self.width, 1, MAX_BEAMS)
        check_value("a search's count", self.count, 1, self.width)
        check_limit("bytes of excluded ids", len(self.excluded), MAX_EXCLUDED_BYTES)


@dataclass(frozen=True, slots=True)
class Recommendation(BatchGroup):
    """The worker derives the stages, the rounds and the tables that the beams share."""

    searches: tuple[CatalogueSearch, ...]
    """One for each sequence whose prompt ends in this step, which asks for one row."""

    def check(self, batch: BatchShape, limits: WorkerInfo) -> None:
        if limits.recommender is None:
            raise ProtocolError("this worker has no catalogue")
        rows = batch.logit_rows
        if not batch.logits_only or rows.max(initial=0) > 1 or batch.num_rows != len(self.searches):
            raise ProtocolError("searches need a logits-only batch, with one row for each")
        if not batch.query_lens[rows > 0].all():
            raise ProtocolError("a search names a stopped sequence")
        for search in self.searches:
            search.check_values()


@dataclass(frozen=True, slots=True)
class RecommendedItems:
    """Best first."""

    ids: bytes
    """A JSON array."""
    scores: F32
    """The sum of the logprobs of each item's tokens."""
