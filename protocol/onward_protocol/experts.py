"""Ranks that share experts, and how the load on them is evened out."""

from dataclasses import dataclass

from onward_protocol.arrays import I32, I32Matrix
from onward_protocol.errors import ProtocolError
from onward_protocol.limits import BatchGroup, BatchShape, WorkerInfo, check_range

NO_LAYER = -1


@dataclass(frozen=True, slots=True)
class ParallelInput(BatchGroup):
    """For data ranks that share experts, and so run every step together."""

    token_counts: I32
    """By data rank. One with none gets an empty batch."""

    def check(self, batch: BatchShape, limits: WorkerInfo) -> None:
        counts = self.token_counts
        check_range("token_counts", counts, len(counts), 0, limits.max_num_batched_tokens)


@dataclass(frozen=True, slots=True)
class ExpertInput(BatchGroup):
    """Carried out after the step, in the order of the fields. Every rank gets the same."""

    collect_load: bool
    """Report how many tokens each physical expert has had since that was last reported."""
    layer_to_preload: int = NO_LAYER
    """Fetch what `placement` needs, in the background. Repeat it until the reply says it is."""
    layer_to_activate: int = NO_LAYER
    placement: I32 | None = None
    """Of that layer: the logical expert in each physical one. Ranks hold even runs of them."""

    def check(self, batch: BatchShape, limits: WorkerInfo) -> None:
        """The layer itself checks a placement."""
        if not limits.has_experts:
            raise ProtocolError("this model has no experts")
        layers = (self.layer_to_preload != NO_LAYER) + (self.layer_to_activate != NO_LAYER)
        if layers != (self.placement is not None):
            raise ProtocolError("a placement goes with one layer, to preload or to activate")


@dataclass(frozen=True, slots=True)
class ExpertLoad:
    """Since the last such message."""

    tokens: I32Matrix
    """By layer and expert."""
    rank_tokens: I32Matrix | None = None
    """By layer and rank, if the ranks hold whole experts."""
    moves: int = 0
    """Physical experts that were given another logical one."""
